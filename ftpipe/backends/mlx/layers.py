"""Replacements for mlx-lm's layers that add LoRA, quantization, trainable token rows and gradient checkpointing.

Like torch's autocast, they cast fp32 weights to the compute dtype on each use.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx import nn

from ftpipe.backends.mlx.architectures import model_code
from ftpipe.backends.mlx.device import Arrays
from ftpipe.backends.model_job import Job
from ftpipe.pipeline.seeded_shuffle import seed_from


def trainable_dtype(job: Job) -> mx.Dtype:
    return mx.float32 if job.settings.master_weights else mx.bfloat16


class Parameters:
    """The trainable weights, by the names that transformers and peft give them in checkpoints."""

    def __init__(self) -> None:
        # For each weight, the module that holds it and its key there.
        self._places: dict[str, tuple[Any, str]] = {}

    def add(self, name: str, module: Any, key: str) -> None:
        self._places[name] = module, key

    def read(self, prefix: str = "") -> Arrays:
        return {name: module[key] for name, (module, key) in self._places.items() if name.startswith(prefix)}

    def write(self, values: Arrays) -> None:
        for name, value in values.items():
            module, key = self._places[name]
            module[key] = value

    @contextmanager
    def replaced(self, values: Arrays) -> Iterator[None]:
        places = {name: self._places[name] for name in values}
        before = {name: module[key] for name, (module, key) in places.items()}
        self.write(values)
        try:
            yield
        finally:
            self.write(before)

    def as_argument(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function` to take the trainable weights as its first argument, as `mx.value_and_grad` requires."""

        def with_weights(values: Arrays, *arguments: Any) -> Any:
            with self.replaced(values):
                return function(*arguments)

        return with_weights


@dataclass
class RunMode:
    """The gradient checkpointing and dropout state of the current micro-batch, shared by all of a model's layers."""

    # How many of the first blocks are recomputed in the backward pass.
    checkpointed_blocks: int = 0
    # None switches dropout off.
    dropout_seed: int | None = None


class Linear(nn.Module):
    def __init__(self, weight: mx.array, bias: mx.array | None, dtype: mx.Dtype) -> None:
        super().__init__()
        self.weight, self.bias, self.dtype = weight, bias, dtype
        self.outputs, self.inputs = weight.shape
        self.bits = self.group_size = 0

    def hold_quantized(self, weight: mx.array, scales: mx.array, biases: mx.array) -> None:
        self.weight, self.scales, self.biases = weight, scales.astype(self.dtype), biases.astype(self.dtype)
        self.bits, self.group_size = weight.shape[1] * 32 // self.inputs, self.inputs // scales.shape[1]

    def dense_weight(self) -> mx.array:
        if not self.bits:
            return self.weight
        return mx.dequantize(self.weight, self.scales, self.biases, group_size=self.group_size, bits=self.bits)

    def dequantize(self) -> None:
        if self.bits:
            self.weight, self.bits = self.dense_weight(), 0
            del self["scales"], self["biases"]

    def product(self, x: mx.array) -> mx.array:
        if not self.bits:
            return x @ self.weight.astype(self.dtype).T
        return mx.quantized_matmul(x, self.weight, self.scales, self.biases, group_size=self.group_size, bits=self.bits)

    def __call__(self, x: mx.array) -> mx.array:
        y = self.product(x.astype(self.dtype))
        return y if self.bias is None else y + self.bias.astype(self.dtype)


class TokenTable(Linear):
    """An embedding matrix or output layer, in which selected token rows can be trained while the rest is frozen."""

    def __init__(self, weight: mx.array, bias: mx.array | None, dtype: mx.Dtype) -> None:
        super().__init__(weight, bias, dtype)
        self.rows: mx.array | None = None

    def set_rows_apart(self, tokens: list[int]) -> None:
        self._tokens = mx.array(tokens)
        self.rows = self.weight[self._tokens]

    def look_up(self, ids: mx.array) -> mx.array:
        found = self.weight[ids]
        if self.rows is None:
            return found
        matches = ids[..., None] == self._tokens
        trained = self.rows[matches.argmax(-1)].astype(found.dtype)
        return mx.where(matches.any(-1, keepdims=True), trained, found)

    def product(self, x: mx.array) -> mx.array:
        logits = super().product(x)
        if self.rows is not None:
            logits[..., self._tokens] = x @ self.rows.astype(self.dtype).T
        return logits


class Vocabulary(nn.Module):
    """Replaces mlx-lm's `embed_tokens` with a module that holds both the input embeddings and the LM head."""

    def __init__(self, embedding: TokenTable, head: TokenTable, padding: int | None, scale: float) -> None:
        super().__init__()
        self.embedding, self.head, self._padding, self._scale = embedding, head, padding, scale

    def __call__(self, ids: mx.array) -> mx.array:
        found = self.embedding.look_up(ids)
        if self._padding is not None:
            # As in transformers, the padding token's row learns nothing from being an input.
            found = mx.where(ids[..., None] == self._padding, mx.stop_gradient(found), found)
        return found if self._scale == 1 else found * self._scale

    def as_linear(self, x: mx.array) -> mx.array:
        return self.head(x)


class Lora(nn.Module):
    """A LoRA layer that matches peft's output. With a `magnitude` vector, it is DoRA."""

    def __init__(self, name: str, base: Linear, down: mx.array, scale: float, dropout: float, mode: RunMode) -> None:
        super().__init__()
        self.base, self.down, self.up = base, down, mx.zeros((base.outputs, len(down)))
        self.magnitude: mx.array | None = None
        self._name, self.scale, self._dropout, self._mode = name, scale, dropout, mode

    def row_norms(self) -> mx.array:
        """Return the adapted weight's row norms, which DoRA treats as constants."""
        down, up = (mx.stop_gradient(each).astype(mx.float32) for each in (self.down, self.up))
        return mx.linalg.norm(self.base.dense_weight().astype(mx.float32) + (self.scale * up) @ down, axis=1)

    def __call__(self, x: mx.array) -> mx.array:
        base, dtype = self.base, self.base.dtype
        x = x.astype(dtype)
        kept, y = self._dropped(x), base.product(x)
        change = (kept @ self.down.astype(dtype).T * self.scale) @ self.up.astype(dtype).T
        if self.magnitude is not None:
            ratio = self.magnitude / self.row_norms()
            change = ((ratio - 1) * (y if kept is x else base.product(kept)) + ratio * change).astype(dtype)
        return y + change if base.bias is None else y + change + base.bias.astype(dtype)

    def _dropped(self, x: mx.array) -> mx.array:
        if not self._dropout or self._mode.dropout_seed is None:
            return x
        # The key is explicit, so that a checkpointed block draws the same mask when it is recomputed.
        key = mx.random.key(seed_from(self._mode.dropout_seed, self._name))
        return x * mx.random.bernoulli(1 - self._dropout, x.shape, key=key) / (1 - self._dropout)


class Block(nn.Module):
    """Wraps an mlx-lm decoder block to add sliding-window attention and gradient checkpointing."""

    # mlx-lm's Llama reads this attribute. Windows are applied here instead.
    use_sliding = False

    def __init__(self, name: str, inner: Any, window: int | None, parameters: Parameters, mode: RunMode) -> None:
        super().__init__()
        self.inner, self._name, self._window, self._trainable, self._mode = inner, name, window, parameters, mode
        # Gemma 2's attention takes only an array as its mask, and has one more axis for heads that share their keys.
        self._folds_heads = hasattr(inner.self_attn, "attn_logit_softcapping")

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        if cache is not None:
            mask = cache.make_mask(x.shape[1], return_array=self._folds_heads, window_size=self._window)
            if self._folds_heads and self.inner.self_attn.repeats > 1 and getattr(mask, "ndim", 0) == 4:
                mask = mask[:, None]
        elif self._window and x.shape[1] > self._window:
            mask = model_code("base").create_causal_mask(x.shape[1], window_size=self._window)
        if int(self._name.rpartition(".")[2]) >= self._mode.checkpointed_blocks:
            return self.inner(x, mask, cache)
        run = self._trainable.as_argument(lambda x: self.inner(x, mask, None))
        return mx.checkpoint(run)(self._trainable.read(f"{self._name}."), x)
