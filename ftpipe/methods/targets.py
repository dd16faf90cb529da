"""Which layers `method.targets` and `method.modules_to_save` select."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import translate

from ftpipe.models.experts import Experts
from ftpipe.models.layers import delta_net_outputs
from ftpipe.pipeline.errors import InputError, did_you_mean
from ftpipe.pipeline.user_patterns import UserPattern

EXPERTS = "experts"
_RANGE = re.compile(r"(?<![^.])(\d{1,9})-(\d{1,9})(?![^.])")
# Stacked experts fuse these two layers, which are separate in dense models and in the weight files.
_FUSED, _HALVES = "gate_up_proj", ("gate_proj", "up_proj")


@dataclass(frozen=True)
class Targets:
    layers: list[str]
    # The parameters that hold one matrix for every expert.
    stacks: list[str]


def select(linear: Sequence[str], wanted: list[str] | None, experts: Experts, *, is_legacy: bool) -> Targets:
    """Return the linear layers and MoE expert tensors that match the `method.targets` patterns in `wanted`."""
    # An MoE router matches only a pattern that names it exactly, never a wildcard or its parent module.
    # A block's layers have its number in their names.
    layers = [name for name in linear if any(part.isdigit() for part in name.split("."))]
    layers = [name for name in layers if name not in experts.custom_routers]
    # Each name that a pattern can match, with what it stands for.
    names = {name: name for name in [*layers, *experts.stacks]}
    names |= {half: stack for stack in experts.stacks for half in _halves(stack)}
    patterns = wanted or []
    taken = {name for each in patterns if not each.startswith("-") for name in _matches(each, names, experts)}
    if all(each.startswith("-") for each in patterns):
        taken = names.keys() - experts.routers - (delta_net_outputs(layers) if is_legacy else set())
    left_out = {name for each in patterns if each.startswith("-") for name in _matches(each[1:], names, experts)}
    chosen = _whole(_in_halves(taken, experts) - _in_halves(left_out, experts), names)
    if wanted and not chosen:
        raise InputError(f"method.targets=[{','.join(wanted)}] leaves no layer to adapt. Leave out fewer.")
    return Targets([name for name in layers if name in chosen], [name for name in experts.stacks if name in chosen])


def saved_modules(names: Sequence[str], wanted: list[str] | None) -> list[str]:
    """Return the module names that end with a suffix in `wanted`. Raise InputError if a suffix matches nothing."""
    for ending in wanted or []:
        if not any(_ends_with(name, ending) for name in names):
            known = _last_parts(names)
            inside = {ending + f".{name}".partition(f".{ending}")[2] for name in names if f".{ending}." in f".{name}"}
            advice = f" Name what it holds, such as {min(inside)}." if inside else did_you_mean(ending, known)
            raise InputError(
                f"method.modules_to_save names {ending}, which is no layer of this model that has weights."
                f"{advice} They are: {', '.join(known)}."
            )
    return [name for name in names if any(_ends_with(name, ending) for ending in wanted or [])]


def refuse_quantized(saved: list[str]) -> None:
    """Raise InputError if any 4-bit layers were chosen to train in full. `saved` lists those layers."""
    if saved:
        raise InputError(
            f"method.modules_to_save names {saved[0]}, whose 4-bit weights cannot be trained. "
            "Remove it, or use method=lora on an unquantized model."
        )


def _matches(pattern: str, names: Collection[str], experts: Experts) -> set[str]:
    if pattern == EXPERTS and (routed := {*experts.stacks, *experts.layers}):
        return routed
    expression = _expression(pattern, names)
    # The end of a name, or else a module that holds layers.
    ends, holds = (UserPattern(rf"(.*\.)?{expression}{rest}", f"{pattern} in method.targets") for rest in ("", r"\..*"))
    found = set(filter(ends.matches_whole, names))
    if not found or "*" in pattern or "?" in pattern:
        found = (found or set(filter(holds.matches_whole, names))).difference(experts.routers)
    if not found:
        known = _last_parts(names)
        known += [EXPERTS] if experts.stacks or experts.layers else []
        raise InputError(
            f"method.targets names {pattern}, which is no linear layer of this model's blocks that can be a target."
            f"{_why_not(pattern, names, experts) or did_you_mean(pattern, known)} They are: {', '.join(known)}. "
            f"Patterns such as *_proj and layers.0-3 match names such as {next(iter(names), 'layers.0.mlp.up_proj')}."
        )
    return found


def _why_not(pattern: str, names: Collection[str], experts: Experts) -> str:
    """Explain why a module that the user named, such as an MoE router, cannot be in `method.targets`."""
    own = pattern.rpartition(".")[2]
    if own in ("gate", "router") and experts.active:
        return " To train the routers, name them in method.modules_to_save."
    if own in ("out_proj", "dt_proj") and any(name.endswith(".in_proj") for name in names):
        return " A state-space layer reads that weight directly, past any adapter."
    return " This method reaches no routed experts in it." if own == EXPERTS else ""


def _expression(pattern: str, names: Collection[str]) -> str:
    """Translate a pattern with wildcards and layer ranges, such as `layers.8-15.*_proj`, into a regular expression."""
    pieces, expression = _RANGE.split(pattern), ""
    numbers = sorted({int(part) for name in names for part in name.split(".") if part.isdecimal()})
    for at in range(0, len(pieces), 3):
        # fnmatch's own end of the text would stand in the middle.
        expression += translate(pieces[at]).removesuffix(r"\Z")
        if at + 1 < len(pieces):
            first, last = int(pieces[at + 1]), int(pieces[at + 2])
            expression += f"(?:{'|'.join(str(each) for each in numbers if first <= each <= last) or '(?!)'})"
    return expression


def _halves(stack: str) -> list[str]:
    owner, _, own = stack.rpartition(".")
    return [f"{owner}.{half}" for half in _HALVES] if own == _FUSED else []


def _in_halves(matched: set[str], experts: Experts) -> set[str]:
    """Replace the name of each fused `gate_up_proj` expert tensor by names for its gate and up projections."""
    fused = {name for name in matched if name in experts.stacks and _halves(name)}
    return (matched - fused).union(*map(_halves, fused))


def _whole(parts: set[str], names: dict[str, str]) -> set[str]:
    """Map matched names back to real weights, refusing a match of only half of a fused `gate_up_proj`."""
    chosen = {names[name] for name in parts}
    for stack in sorted(chosen - parts):
        if not parts.issuperset(_halves(stack)):
            raise InputError(
                f"method.targets takes only one of {' and '.join(_HALVES)}, which this model's experts hold in one "
                f"tensor, {stack}. Name both or neither, or leave the experts out with -{EXPERTS}."
            )
    return chosen


def _last_parts(names: Collection[str]) -> list[str]:
    """Return the names' distinct endings, such as `q_proj`, for an error message."""
    endings = {name.rpartition(".")[2] for name in names}
    return sorted(each for each in endings if not each.isdigit())


def _ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")
