"""Loads a base model for MLX: mlx-lm's model code, filled with the stored weights and ftpipe's layers."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import mlx.core as mx
from mlx import nn

from ftpipe.backends.mlx.architectures import Architecture, fixed_up_to, make_rope, model_code, rope_parameters
from ftpipe.backends.mlx.device import DTYPES, Arrays, load_arrays, number
from ftpipe.backends.mlx.layers import Block, Linear, Parameters, RunMode, TokenTable, Vocabulary, trainable_dtype
from ftpipe.backends.model_job import Job
from ftpipe.pipeline.atomic_files import read_json
from ftpipe.pipeline.errors import InputError, first_line

Layer = TypeVar("Layer", bound=Linear)
_NOT_FOR_TEXT = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.|.*\.rotary_emb\.inv_freq$")
HEAD = "lm_head"


class StoredWeights:
    """The language model's tensors in its safetensors files, named without any multimodal prefix.

    Tensors are read lazily, so QLoRA never holds the whole model in full precision.
    """

    def __init__(self, job: Job, architecture: Architecture, dtype: mx.Dtype) -> None:
        self._architecture, self._dtype, self._arithmetic = architecture, dtype, DTYPES[job.device.precision]
        self._left: Arrays = {}
        folder = job.model_folder
        index = None if (folder / "model.safetensors").is_file() else read_json(folder / "model.safetensors.index.json")
        for file in sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]:
            try:
                tensors = load_arrays(folder / file)
            except (RuntimeError, ValueError) as error:
                raise self._unusable(f"cannot be loaded: {first_line(error)}") from error
            self._left |= {_text_name(name): each for name, each in tensors.items() if not _NOT_FOR_TEXT.match(name)}

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, shape: tuple[int, ...]) -> mx.array:
        tensor = self._pop(name)
        if tensor.shape != shape:
            raise self._unusable(f"stores {name} as {tensor.shape}, but its config.json implies {shape}.")
        return tensor.astype(self._dtype)

    def take_layer(self, kind: type[Layer], name: str, shape: tuple[int, ...], has_bias: bool) -> Layer:
        bias = self.take(f"{name}.bias", shape[:1]) if has_bias else None
        if f"{name}.scales" not in self._left:
            return kind(self.take(f"{name}.weight", shape), bias, self._arithmetic)
        if f"{name}.biases" not in self._left:
            mode = self._architecture.quantization.get("mode", "unknown")
            self._architecture.refuse(f"{mode} quantization", "Name an unquantized model, or an affine 4-bit one.")
        layer = kind(mx.zeros(shape), bias, self._arithmetic)
        layer.hold_quantized(*(self._pop(f"{name}.{part}") for part in ("weight", "scales", "biases")))
        return layer

    def check_all_taken(self) -> None:
        if self._left:
            self._architecture.refuse(f"the weight {min(self._left)}")

    def _pop(self, name: str) -> mx.array:
        if name not in self._left:
            raise self._unusable(f"lacks the weight {name}, which a causal language model needs.")
        return self._left.pop(name)

    def _unusable(self, problem: str) -> InputError:
        return InputError(f"model.name={self._architecture.model_name} {problem} Check its files.")


def _text_name(name: str) -> str:
    """Strip the language-model prefix from a weight's name, in either layout of multimodal checkpoints."""
    return name.removeprefix("language_model.").replace("model.language_model.", "model.", 1)


class Model:
    """Wraps a loaded mlx-lm model, and exposes its layers under the names that transformers uses."""

    def __init__(self, job: Job) -> None:
        config = read_json(job.model_folder / "config.json") or {}
        self.architecture = architecture = Architecture(job.model_name, config)
        self.parameters, self.mode, self.dtype = Parameters(), RunMode(), DTYPES[job.device.precision]
        self.embedding_name = f"{architecture.trunk_name}.embed_tokens"
        limit = fixed_up_to(architecture)
        if limit and job.longest > limit:
            architecture.refuse(f"another position encoding past {limit:,} tokens", f"Use data.max_length={limit}.")
        self.context: int | None = limit or architecture.config.get("max_position_embeddings")
        self.whole = _skeleton(architecture)
        self.trunk = self.whole.model
        stored = StoredWeights(job, architecture, self.dtype if job.method.freezes_base else trainable_dtype(job))
        self.vocabulary = self._load_vocabulary(stored)
        self.added_tokens = self._grow_vocabulary(max(job.chat_token_ids, default=0) + 1)
        # The other layers that have weights, by transformers' names, and each one's parent and key there.
        self.modules: dict[str, Any] = {}
        self._places: dict[str, tuple[Any, str | int]] = {}
        self._load(self.trunk, "model", stored)
        stored.check_all_taken()
        self.trunk.embed_tokens = self.vocabulary
        if HEAD in self.whole:
            self.whole.lm_head = self.vocabulary.as_linear
        for at, (block, layer_type) in enumerate(zip(self.trunk.layers, architecture.layer_types(), strict=True)):
            if isinstance(block.self_attn.rope, nn.RoPE):
                block.self_attn.rope = make_rope(architecture, layer_type, block.self_attn.rope)
            name = f"{architecture.trunk_name}.layers.{at}"
            window = architecture.config.get("sliding_window") if "sliding" in layer_type else None
            self.trunk.layers[at] = Block(name, block, window, self.parameters, self.mode)

    @property
    def is_tied(self) -> bool:
        return self.vocabulary.head is self.vocabulary.embedding

    def tables(self) -> dict[str, TokenTable]:
        head = {} if self.is_tied else {HEAD: self.vocabulary.head}
        return {self.embedding_name: self.vocabulary.embedding, **head}

    def linear_layers(self) -> dict[str, Linear]:
        return {name: module for name, module in self.modules.items() if isinstance(module, Linear)}

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """Make the model compute in fp32 inside the context."""
        # MLX's type promotion upcasts all the other layers.
        layers = [*self.tables().values(), *self.linear_layers().values()]
        try:
            for layer in layers:
                layer.dtype = mx.float32
            yield
        finally:
            for layer in layers:
                layer.dtype = self.dtype

    def weights(self) -> Iterator[tuple[str, Any, str]]:
        """Yield (module name, module, "weight" or "bias") for each parameter of the base model."""
        for name, module in {**self.tables(), **self.modules}.items():
            yield from ((name, module, key) for key in ("weight", "bias") if key in module)

    def sizes(self) -> Counter[mx.Dtype]:
        """Count the base model's parameters by dtype."""
        sizes: Counter[mx.Dtype] = Counter()
        for _, module, key in self.weights():
            is_packed = module[key].dtype == mx.uint32
            sizes[module[key].dtype] += module.inputs * module.outputs if is_packed else module[key].size
        return sizes

    def replace(self, name: str, module: Any) -> None:
        parent, key = self._places[name]
        parent[key] = module

    def _load(self, parent: Any, path: str, stored: StoredWeights) -> None:
        for key, child in list(enumerate(parent) if isinstance(parent, list) else parent.items()):
            stored_as = f"{path}.{key}"
            name = self.architecture.trunk_name + stored_as.removeprefix("model")
            if isinstance(child, mx.array):
                parent[key] = stored.take(stored_as, child.shape)
            elif isinstance(child, nn.Linear):
                parent[key] = stored.take_layer(Linear, stored_as, child.weight.shape, "bias" in child)
            elif isinstance(child, nn.Module | list):
                self._load(child, stored_as, stored)
            if isinstance(child, nn.Module) and "weight" in child:
                self.modules[name], self._places[name] = parent[key], (parent, key)

    def _load_vocabulary(self, stored: StoredWeights) -> Vocabulary:
        config, shape = self.architecture.config, self.trunk.pop("embed_tokens").weight.shape
        head = embedding = stored.take_layer(TokenTable, "model.embed_tokens", shape, False)
        # As under QLoRA, the tables are not quantized. Their rows can then be trained and added to.
        embedding.dequantize()
        if f"{HEAD}.weight" in stored or not config["tie_word_embeddings"]:
            head = stored.take_layer(TokenTable, HEAD, shape, f"{HEAD}.bias" in stored)
            head.dequantize()
            if config["tie_word_embeddings"] and head.bias is None and mx.array_equal(head.weight, embedding.weight):
                head = embedding
        scale = 1.0
        if self.architecture.kind == "gemma3_text":
            # mlx-lm rounds the embeddings' multiplier to bf16 in every precision.
            exact = mx.array(config["hidden_size"] ** 0.5)
            scale = number(exact.astype(embedding.weight.dtype)) / number(exact.astype(mx.bfloat16))
        return Vocabulary(embedding, head, config.get("pad_token_id"), scale)

    def _grow_vocabulary(self, needed: int) -> list[int]:
        """Extend the embeddings to `needed` rows, setting new rows to the mean embedding. Return the new token ids."""
        added = list(range(len(self.vocabulary.embedding.weight), needed))
        for table in self.tables().values() if added else ():
            mean = table.weight.astype(mx.float32).mean(0, keepdims=True).astype(table.weight.dtype)
            table.weight = mx.concatenate([table.weight, mx.repeat(mean, len(added), 0)])
            if table.bias is not None:
                table.bias = mx.pad(table.bias, (0, len(added)))
        return added


def _skeleton(architecture: Architecture) -> Any:
    """Build an mlx-lm model with placeholder weights, and without sliding windows, RoPE scaling or an LM head."""
    rope = rope_parameters(architecture, "full_attention")
    config = {
        **architecture.config,
        **dict.fromkeys(("rope_scaling", "rope_parameters", "layer_types")),
        "partial_rotary_factor": rope["partial_rotary_factor"],
        "sliding_window_pattern": 1,
        "tie_word_embeddings": True,
    }
    try:
        code = model_code("llama" if architecture.kind == "mistral" else architecture.kind)
        # Its random weights are lazy, so they take no memory.
        return code.Model(code.ModelArgs.from_dict(config))
    except (ImportError, TypeError, ValueError) as error:
        raise InputError(
            f"model.name={architecture.model_name} cannot be built by mlx-lm: {first_line(error)}. "
            "Check its config.json, upgrade mlx-lm, or use device=cpu."
        ) from error
