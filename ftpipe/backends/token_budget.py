"""How much fits: the token budget and gradient checkpointing that a run starts with."""

from dataclasses import dataclass
from typing import Any

from ftpipe.backends.job import Setup
from ftpipe.training.batching.plan import CHUNKED_LOSS, FUSED_LAYERS, ExecutionOptions

# Each pass reads all the weights, so larger ones are faster. Past these sizes the gain is not worth the memory.
_ENOUGH_TOKENS = {"cpu": 1536, "cuda": 16384, "hpu": 16384, "mlx": 4096}
_USABLE_SHARE = 0.8


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    # The width of the MLPs that one token passes through.
    inner: int
    vocabulary: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Shape":
        """From a transformers config, as a dict."""
        config = {**config, **(config.get("text_config") or {})}

        def size(*names: str) -> int:
            return next((value for name in names if isinstance(value := config.get(name), int)), 0)

        hidden = size("hidden_size", "n_embd", "d_model")
        inner = (size("intermediate_size", "n_inner") or 4 * hidden) * (size("num_experts_per_tok") or 1)
        return cls(size("num_hidden_layers", "n_layer", "n_layers"), hidden, inner, size("vocab_size"))

    def bytes_per_token(self, precision: str, fast_paths: tuple[str, ...], checkpointing: bool) -> float:
        width = 4 if precision == "fp32" else 2
        block = (8 * self.hidden + 3 * self.inner) * width * (1 if FUSED_LAYERS in fast_paths else 2.5)
        stored = self.hidden * 4 if checkpointing else block
        return stored * self.layers + 3 * block + (0 if CHUNKED_LOSS in fast_paths else 16 * self.vocabulary)


def bytes_for_logits(kind: str) -> int:
    """What the chunked loss works in."""
    return 2 << 30 if kind in ("cuda", "hpu") else 1 << 27


def fitting_execution(
    setup: Setup, shape: Shape, free_bytes: int, fast_paths: tuple[str, ...], can_checkpoint: bool
) -> ExecutionOptions:
    """`room` is the free memory less what the gradients will take, in bytes."""
    settings, kind = setup.settings, setup.device.kind

    def tokens_that_fit(checkpointing: bool) -> int:
        each = shape.bytes_per_token(setup.device.precision, fast_paths, checkpointing)
        return int((free_bytes - bytes_for_logits(kind)) * _USABLE_SHARE / max(each, 1))

    checkpointing = settings.gradient_checkpointing
    if checkpointing == "auto":
        checkpointing = can_checkpoint and tokens_that_fit(False) < setup.longest
    budget = min(_ENOUGH_TOKENS[kind], max(tokens_that_fit(bool(checkpointing)), 64))
    return ExecutionOptions(
        settings.max_tokens or budget,
        bool(checkpointing),
        fast_paths,
        setup.has_static_shapes,
        setup.engine.needs_lockstep,
    )
