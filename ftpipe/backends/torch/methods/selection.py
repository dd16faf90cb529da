"""The chosen layers and expert stacks, spelled so that peft selects exactly those."""

import math
import re
from typing import Any

from peft.tuners.lora import LoraLayer

from ftpipe.methods.lora import Lora
from ftpipe.methods.targets import Targets
from ftpipe.methods.trainable import shortest_names
from ftpipe.models.experts import Experts
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.versions import version_of

# In a model with stacked experts, peft reads these as the names that the experts had in transformers 4.
_TAKEN_FOR_EXPERTS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3", "gate")


def peft_selection(model: Any, method: Lora, targets: Targets, experts: Experts) -> dict[str, Any]:
    """Return the fields of a LoraConfig that say what is adapted, and at which rank."""
    modules = shortest_names(targets.layers, (name for name, _ in model.named_modules()))
    if method.legacy_experts:
        return {"target_modules": modules}
    if experts.stacks and (unclear := {*modules} & {*_TAKEN_FOR_EXPERTS}):
        in_full = [name for name in targets.layers if name.rpartition(".")[2] in unclear]
        modules = [name for name in modules if name not in unclear] + in_full
    stacks = _short_stacks(targets.stacks, [name for name, _ in model.named_parameters()])
    apart = {*targets.layers} & {*experts.layers}
    patterns = sorted({*map(re.escape, stacks), *(re.sub(r"\d+", r"\\d+", re.escape(name)) for name in apart)})
    # The experts keep the other layers' scale, so one learning rate suits all.
    rank = method.rank_of_experts(experts)
    alpha = method.alpha * (math.sqrt(rank / method.rank) if method.rslora else rank / method.rank)
    patterns = patterns if rank != method.rank else []
    return {
        "target_modules": modules,
        "target_parameters": stacks or None,
        "rank_pattern": dict.fromkeys(patterns, rank),
        "alpha_pattern": dict.fromkeys(patterns, int(alpha) if alpha.is_integer() else alpha),
    }


def refuse_skipped_layers(model: Any, targets: Targets) -> None:
    """Refuse what peft 0.21 does: however a dense MLP's layers are spelled, it takes them for the experts'."""
    if skipped := [name for name in targets.layers if not isinstance(model.get_submodule(name), LoraLayer)]:
        mlps = dict.fromkeys(f"-{name.split('.')[-2]}.{name.split('.')[-1]}" for name in skipped)
        raise InputError(
            f"peft {version_of('peft')} cannot adapt {skipped[0]} in a model with stacked experts. Upgrade to peft "
            f"0.22, or leave such layers out with 'method.targets=[{','.join(mlps)}]'."
        )


def _short_stacks(stacks: list[str], parameters: list[str]) -> list[str]:
    """Return `experts.down_proj` and the like where that selects the same stacks."""

    def ending(name: str) -> str:
        return ".".join(name.split(".")[-2:])

    endings = set(map(ending, stacks))
    return sorted(endings) if {name for name in parameters if ending(name) in endings} == {*stacks} else stacks
