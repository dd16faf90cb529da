"""Estimates activation memory, and picks the tokens per micro-batch and the gradient checkpointing that fit."""

from dataclasses import dataclass, replace
from typing import Any

from ftpipe.backends.model_job import Setup, may_offload_activations
from ftpipe.models.experts import active_experts
from ftpipe.training.step_plan import CHUNKED_LOSS, FUSED_LAYERS, ExecutionOptions

_USABLE_SHARE = 0.8
# Sharded weights stay gathered during generation if they fit in this share of free memory.
SHARE_FOR_GATHERED_WEIGHTS = 0.4
# How many score matrices unfused attention's backward allocates, besides those that the forward saved.
_SCORES_IN_THE_BACKWARD = 2.5


@dataclass(frozen=True)
class ModelShape:
    """The dimensions of a transformer that decide its activation memory."""

    layers: int
    hidden: int
    # The width of the MLPs that one token passes through.
    inner: int
    vocabulary: int
    # How many routed experts a token is copied to.
    routes: int = 0
    heads: int = 0
    # Whether attention scores go through a tanh, as Gemma 2's do.
    caps_scores: bool = False

    @classmethod
    def of(cls, config: dict[str, Any]) -> "ModelShape":
        """Read the model's dimensions from its transformers config, as a dict."""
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
        layers, heads = size("num_hidden_layers", "n_layer", "n_layers"), size("num_attention_heads", "n_head")
        caps_scores = bool(config.get("attn_logit_softcapping"))
        return cls(layers, hidden, inner, size("vocab_size"), routes, heads, caps_scores)

    def activation_bytes(self, tokens: int, precision: str, execution: ExecutionOptions) -> float:
        """Return the peak bytes of activations and their gradients in a micro-batch of `tokens` tokens."""
        block, is_fused = self._block_bytes(precision, execution), FUSED_LAYERS in execution.fast_paths
        recomputed = execution.checkpointed_blocks(self.layers)
        inputs = 0 if execution.offloads_activations else self.hidden * 4
        # One block more for the one that is being recomputed, or for the plain layers' temporary tensors.
        held = self.layers - recomputed + (1 if recomputed or not is_fused else 0)
        stored = recomputed * inputs + held * block
        logits = 0 if CHUNKED_LOSS in execution.fast_paths else 16 * self.vocabulary
        # The backward's temporaries are mostly the MLP's, which processes a row beyond the budget in tiles.
        at_once = min(tokens, execution.tile_tokens) if is_fused and not self.routes else tokens
        return tokens * (stored + logits) + at_once * 2 * block

    def slack_bytes(self, tokens: int, precision: str, execution: ExecutionOptions) -> float:
        """Return the bytes to reserve for memory fragmentation."""
        # Only fused layers without gradient checkpointing need a reserve. Other setups have memory to spare.
        has_spare = execution.checkpointed_blocks(self.layers) or FUSED_LAYERS not in execution.fast_paths
        return 0 if has_spare else tokens * self._block_bytes(precision, execution)

    def score_bytes(self, tokens: int, setup: Setup, execution: ExecutionOptions) -> float:
        """Estimate the bytes of attention scores stored for the backward pass, which is 0 with fused attention."""
        # This is the worst case, in which every row has the greatest length.
        if not setup.device.type.keeps_attention_scores:
            return 0
        # The first blocks are the checkpointed ones, so the others' scores are gone when those are recomputed.
        blocks = max(self.layers - execution.checkpointed_blocks(self.layers), 1)
        matrices = blocks * (2 if self.caps_scores else 1) + _SCORES_IN_THE_BACKWARD
        # A sliding window only masks its matrix, which is as large as any other.
        return tokens * matrices * self.heads * setup.longest * (4 if setup.device.precision == "fp32" else 2)

    def _block_bytes(self, precision: str, execution: ExecutionOptions) -> float:
        """Return the activation bytes per token that one transformer block stores for the backward pass."""
        numbers = (8 + self.routes) * self.hidden + (5 if self.routes else 3) * self.inner
        return numbers * (4 if precision == "fp32" else 2) * (1 if FUSED_LAYERS in execution.fast_paths else 2.5)


def fitting_execution(
    setup: Setup, shape: ModelShape, free_bytes: int, fast_paths: tuple[str, ...], can_checkpoint: bool
) -> ExecutionOptions:
    """Choose the gradient checkpointing and the tokens per micro-batch so that activations fit `free_bytes`."""
    settings, device, precision = setup.settings, setup.device.type, setup.device.precision
    plain = ExecutionOptions(1, False, fast_paths, setup.has_static_shapes, setup.engine.needs_lockstep)
    for recomputation in _recomputations(setup, shape.layers, can_checkpoint):
        execution = plain.recomputing(*recomputation)
        each = shape.activation_bytes(1, precision, execution) + shape.slack_bytes(1, precision, execution)
        each += shape.score_bytes(1, setup, execution)
        tokens = int((free_bytes - device.logits_bytes) * _USABLE_SHARE / max(each, 1))
        if tokens >= setup.longest:
            break
    largest = device.largest_budget(precision)
    return replace(execution, max_tokens=settings.max_tokens or min(largest, max(tokens, 64)))


def _recomputations(setup: Setup, layers: int, can_checkpoint: bool) -> list[tuple[float, bool]]:
    """List gradient checkpointing options, fastest first, as (fraction of blocks, whether to offload to CPU)."""
    checkpointing, offloading = setup.settings.gradient_checkpointing, setup.settings.offload_activations
    if checkpointing is False or not can_checkpoint:
        return [(0.0, False)]
    shares = [blocks / layers for blocks in range(layers)] if checkpointing == "auto" else []
    on_device = [] if offloading is True else [(share, False) for share in (*shares, 1.0)]
    may_offload = offloading is True or may_offload_activations(setup.settings, setup.device)
    return [*on_device, (1.0, True)] if may_offload else on_device
