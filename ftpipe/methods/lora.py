"""LoRA, QLoRA and DoRA: choosing the layers and embedding rows to train, and initializing the adapter."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ftpipe.methods.base import Method
from ftpipe.methods.targets import EXPERTS, Targets, saved_modules, select
from ftpipe.models.experts import Experts
from ftpipe.models.parameter_counts import ModelStats
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.seeded_shuffle import seed_from
from ftpipe.pipeline.setting_declarations import Condition
from ftpipe.pipeline.unused_settings import refusal
from ftpipe.training.backend import Floats

PLAIN_LAYERS = Condition("a target that is no stack of experts", "on stacked experts, which are the only targets")
ADAPTED_EXPERTS = Condition("routed experts among the targets", "where no routed expert gets an adapter")
# Returns the rows [start, stop) of an embedding table, and none past its end.
ReadRows = Callable[[int, int], Floats]
# Tokens that never occurred in training were all pushed the same way, or never moved from zero.
# In SmolLM2, chat tokens have a twin at a cosine of 0.9998 before instruction tuning and 0.993 after it.
_TWIN_SIMILARITY = 0.999
_VANISHED_NORM = 0.05
_ROWS_AT_ONCE = 8192


@dataclass(frozen=True)
class Lora(Method):
    rank: int
    alpha: float
    rslora: bool
    dropout: float
    targets: list[str] | None
    modules_to_save: list[str] | None
    expert_rank: int | str | None
    legacy_experts: bool
    legacy_targets: bool
    vision: str = "frozen"
    token_rows: str = "auto"

    implementations: ClassVar = {
        "torch": "ftpipe.backends.torch.methods.lora:TorchLora",
        "mlx": "ftpipe.backends.mlx.methods:MlxLora",
    }
    has_adapter = True

    @property
    def effective_alpha(self) -> float:
        return self.alpha * math.sqrt(self.rank) if self.rslora else self.alpha

    @property
    def trains_whole_layers(self) -> bool:
        return bool(self.modules_to_save) or self.vision != "frozen"

    def adapted(self, linear: Sequence[str], experts: Experts, saved: Collection[str]) -> Targets:
        """Return the linear layers and MoE expert tensors that get an adapter, leaving out `modules_to_save`."""
        experts = Experts() if self.legacy_experts else experts
        chosen = select(linear, self.targets, experts, is_legacy=self.legacy_targets)
        layers = [name for name in chosen.layers if name not in saved]
        stacks = [name for name in chosen.stacks if name.rpartition(".")[0] not in saved]
        if not chosen.layers and not chosen.stacks:
            raise InputError("This model's blocks have no linear layers to adapt. Use method=full.")
        is_named = any(not pattern.startswith("-") for pattern in self.targets or [])
        if not (layers or stacks) or (is_named and Targets(layers, stacks) != chosen):
            both = next(name for name in [*chosen.layers, *chosen.stacks] if name not in (*layers, *stacks))
            raise InputError(
                f"{both} is in both method.targets and method.modules_to_save. "
                "A layer is either adapted or trained in full, and at least one must be adapted."
            )
        if stacks and self.has_magnitudes:
            if is_named:
                raise InputError(
                    f"method.targets takes in {stacks[0]}, but peft has no DoRA for stacked experts. "
                    f"Add -{EXPERTS} to method.targets, or use method=lora."
                )
            stacks = []
        if self.dropout and not layers:
            raise refusal("method.dropout", PLAIN_LAYERS)
        if isinstance(self.expert_rank, int) and not stacks and not {*layers} & {*experts.layers}:
            raise refusal("method.expert_rank", ADAPTED_EXPERTS)
        return Targets(layers, stacks)

    def rank_of_experts(self, experts: Experts) -> int:
        """Return each routed expert's LoRA rank. By default it is `rank` divided by the experts active per token."""
        if isinstance(self.expert_rank, str):
            return self.rank
        return self.expert_rank or max(self.rank // (1 if self.legacy_experts else experts.active or 1), 1)

    def count_parameters(self, model: ModelStats) -> tuple[int, int]:
        saved = saved_modules([*model.modules, *model.ties], self.modules_to_save)
        whole, experts = {model.ties.get(name, name) for name in saved}, model.experts
        targets, expert_rank = self.adapted(list(model.linear), experts, whole), self.rank_of_experts(experts)
        routed = set(experts.layers)
        ranks = {name: expert_rank if name in routed else self.rank for name in targets.layers}
        adapters = sum(rank * sum(model.linear[name]) for name, rank in ranks.items())
        for name in targets.stacks:
            count, outputs, inputs = experts.stacks[name]
            adapters += expert_rank * count * (outputs + inputs)
        vision = model.vision.trained(self.vision)
        adapters += self.rank * sum(map(sum, vision.layers.values()))
        if self.has_magnitudes:
            adapters += sum(model.linear[name][0] for name in ranks) + sum(shape[0] for shape in vision.layers.values())
        return adapters + vision.projector + sum(model.modules[name] for name in whole), model.parameters


@dataclass(frozen=True)
class QLora(Lora):
    double_quant: bool = True

    quantizes_base = True


class Dora(Lora):
    has_magnitudes = True


def down_matrix(seed: int, name: str, shape: tuple[int, ...]) -> Floats:
    """Return LoRA's initial A matrix, from peft's distribution but drawn by NumPy, so that all backends agree."""
    generator = np.random.Generator(np.random.PCG64(seed_from("adapter", seed, name)))
    return ((generator.random(shape) * 2 - 1) / math.sqrt(shape[1])).astype(np.float32)


def shortest_names(layers: list[str], all_names: Iterable[str]) -> list[str]:
    """Shorten layer names to suffixes such as `q_proj`, unless a suffix would also match other layers."""
    endings = {name.rpartition(".")[2] for name in layers}
    matched = {name for name in all_names if name.rpartition(".")[2] in endings}
    # Serving engines expect the short names.
    return sorted(endings) if matched == set(layers) else layers


def token_rows(tables: Iterable[ReadRows], chat_tokens: list[int], added: Iterable[int], is_foreign: bool) -> list[int]:
    """Return the ids of the new or untrained tokens, whose embeddings must be trained along with the adapter."""
    # Under another model's chat template, the chat tokens have roles that this model has never seen.
    if is_foreign:
        return sorted({*chat_tokens, *added})
    # `tables` read the input embeddings and, if it is untied, the output layer.
    return sorted({*added, *(token for table in tables for token in _untrained(table, chat_tokens))})


def _untrained(table: ReadRows, token_ids: list[int]) -> list[int]:
    """Return the tokens whose embedding looks untrained: nearly zero, or nearly parallel to another token's."""
    if not token_ids:
        return []
    rows = np.concatenate([table(token, token + 1) for token in token_ids])
    twins, first = np.zeros(len(rows), np.int64), 0
    while len(block := table(first, first + _ROWS_AT_ONCE)):
        twins += (_directions(rows) @ _directions(block).T > _TWIN_SIMILARITY).sum(1)
        first += len(block)
    typical = np.median(np.linalg.norm(table(0, _ROWS_AT_ONCE), axis=1))
    # Every row is its own twin.
    untrained = (twins > 1) | (np.linalg.norm(rows, axis=1) < _VANISHED_NORM * typical)
    return [token for token, flag in zip(token_ids, untrained.tolist(), strict=True) if flag]


def _directions(rows: Floats) -> Floats:
    lengths: Floats = np.linalg.norm(rows, axis=1, keepdims=True)
    return (rows / np.maximum(lengths, 1e-12)).astype(np.float32, copy=False)
