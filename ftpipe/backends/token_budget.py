"""How much fits: the token budget and gradient checkpointing that a run starts with."""

from dataclasses import dataclass
from typing import Any

from ftpipe.backends.job import Setup
from ftpipe.models.experts import active_experts
from ftpipe.training.batching.plan import CHUNKED_LOSS, FUSED_LAYERS, ExecutionOptions

_USABLE_SHARE = 0.8


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    # The width of the MLPs that one token passes through.
    inner: int
    vocabulary: int
    # How many routed experts a token is copied to.
    routes: int = 0

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Shape":
        """Read the sizes from a transformers config."""
        config = {**config, **(config.get("text_config") or {})}

        def size(*names: str) -> int:
            return next((value for name in names if isinstance(value := config.get(name), int)), 0)

        hidden = size("hidden_size", "n_embd", "d_model")
        inner, routes = size("intermediate_size", "n_inner") or 4 * hidden, 0
        if size("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts") > 1:
            routes, expert = active_experts(config), size("moe_intermediate_size") or inner
            shared = size(
                "shared_expert_intermediate_size", "shared_intermediate_size", "moe_shared_expert_intermediate_size"
            )
            inner = routes * expert + (shared or expert * size("n_shared_experts", "num_shared_experts"))
        return cls(size("num_hidden_layers", "n_layer", "n_layers"), hidden, inner, size("vocab_size"), routes)

    def bytes_per_token(self, precision: str, fast_paths: tuple[str, ...], checkpointing: bool) -> float:
        width = 4 if precision == "fp32" else 2
        block = (
            ((8 + self.routes) * self.hidden + (5 if self.routes else 3) * self.inner)
            * width
            * (1 if FUSED_LAYERS in fast_paths else 2.5)
        )
        stored = self.hidden * 4 if checkpointing else block
        return stored * self.layers + 3 * block + (0 if CHUNKED_LOSS in fast_paths else 16 * self.vocabulary)


def fitting_execution(
    setup: Setup, shape: Shape, free_bytes: int, fast_paths: tuple[str, ...], can_checkpoint: bool
) -> ExecutionOptions:
    """Choose the options that fit `free_bytes`, the memory that the weights, gradients and optimizer leave."""
    settings, device = setup.settings, setup.device.type

    def tokens_that_fit(checkpointing: bool) -> int:
        each = shape.bytes_per_token(setup.device.precision, fast_paths, checkpointing)
        return int((free_bytes - device.logits_bytes) * _USABLE_SHARE / max(each, 1))

    checkpointing = settings.gradient_checkpointing
    if checkpointing == "auto":
        checkpointing = can_checkpoint and tokens_that_fit(False) < setup.longest
    budget = min(device.enough_tokens, max(tokens_that_fit(bool(checkpointing)), 64))
    return ExecutionOptions(
        settings.max_tokens or budget,
        bool(checkpointing),
        fast_paths,
        setup.has_static_shapes,
        setup.engine.needs_lockstep,
    )
