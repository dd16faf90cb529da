"""LoRA, and its variants QLoRA and DoRA."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ftpipe.methods.base import Method
from ftpipe.methods.targets import EXPERTS, Targets, select
from ftpipe.methods.trainable import saved_modules
from ftpipe.models.experts import Experts
from ftpipe.models.stats import ModelStats
from ftpipe.pipeline.errors import InputError


@dataclass(frozen=True)
class Lora(Method):
    rank: int
    alpha: float
    rslora: bool
    dropout: float
    targets: list[str] | None
    modules_to_save: list[str] | None
    expert_rank: int | None
    legacy_experts: bool
    vision: str = "frozen"

    implementations: ClassVar = {
        "torch": "ftpipe.backends.torch.methods.lora:TorchLora",
        "mlx": "ftpipe.backends.mlx.methods:MlxLora",
    }
    has_adapter = True

    def adapted(self, linear: Sequence[str], experts: Experts, saved: Collection[str]) -> Targets:
        """Return what gets an adapter, beside the modules that are `saved` and so train in full."""
        experts = Experts() if self.legacy_experts else experts
        chosen = select(linear, self.targets, experts)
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
            raise InputError("method.dropout has no effect on stacked experts, which are the only targets. Remove it.")
        if self.expert_rank and not stacks and not {*layers} & {*experts.layers}:
            raise InputError("method.expert_rank has no effect, since no routed expert gets an adapter. Remove it.")
        return Targets(layers, stacks)

    def rank_of_experts(self, experts: Experts) -> int:
        """Return each routed expert's rank. By default, those that a token goes through share the usual rank."""
        return self.expert_rank or max(self.rank // (1 if self.legacy_experts else experts.active or 1), 1)

    def count_parameters(self, model: ModelStats) -> tuple[int, int]:
        saved = saved_modules([*model.modules, *model.ties], self.modules_to_save)
        whole, experts = {model.ties.get(name, name) for name in saved}, model.experts
        targets, expert_rank = self.adapted(list(model.linear), experts, whole), self.rank_of_experts(experts)
        ranks = dict.fromkeys(targets.layers, self.rank) | dict.fromkeys(
            {*targets.layers} & {*experts.layers}, expert_rank
        )
        adapters = sum(rank * sum(model.linear[name]) for name, rank in ranks.items())
        adapters += sum(
            expert_rank * count * sum(shape) for count, *shape in map(experts.stacks.__getitem__, targets.stacks)
        )
        tower = model.vision.layers.values() if self.vision == "tower" else ()
        adapters += self.rank * sum(map(sum, tower))
        magnitudes = sum(shape[0] for shape in (*map(model.linear.__getitem__, ranks), *tower)) * self.has_magnitudes
        in_full = sum(model.modules[name] for name in whole) + model.vision.projector * (self.vision != "frozen")
        return adapters + magnitudes + in_full, model.parameters

    def differs_from_legacy(self, model: ModelStats) -> bool:
        experts = model.experts
        if self.legacy_experts or not experts.active:
            return False
        if self.quantizes_base or not self.targets:
            return True
        chosen = select(list(model.linear), self.targets, experts)
        # peft used to adapt the stacks too where a dense layer has a name like theirs.
        is_like_a_stack = any(name.endswith(("gate_proj", "up_proj", "down_proj")) for name in chosen.layers)
        return bool(chosen.stacks or is_like_a_stack or {*chosen.layers} & {*experts.layers})


@dataclass(frozen=True)
class QLora(Lora):
    double_quant: bool = True

    quantizes_base = True


class Dora(Lora):
    has_magnitudes = True
