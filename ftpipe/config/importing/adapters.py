"""The method, and an adapter's settings."""

import re
from dataclasses import dataclass

from ftpipe.config.importing.ledger import Keys

_CHOICE = re.compile(r"\(([^()]*)\)(\??)")
_ANY_NUMBER = re.compile(r"\[\\d\]\+|\\d\+|\[0-9\]\+")
# A layer of every block of the language model.
_IN_ALL_BLOCKS = re.compile(r"(?:\.\*\.?|(?:(?:language_|text_)?model\.)*layers\.#\.)(?:[a-z_]\w*\.)*([a-z]\w*)")
_MOST_CHOICES = _LONGEST_PATTERN = 500
OUTSIDE_BLOCKS = ("embed_tokens", "lm_head")


@dataclass(frozen=True)
class AdapterNames:
    """What a trainer calls an adapter's settings."""

    rank: str
    modules_to_save: str
    dora: str = "use_dora"
    rslora: str = "use_rslora"


def method(keys: Keys, chosen_by: str, names: AdapterNames, *, has_adapter: bool, bits: float) -> None:
    is_dora = has_adapter and keys.on(names.dora)
    plain = {"method": "dora" if is_dora else "lora" if has_adapter else "full"}
    chosen_by += f" {names.dora}" if has_adapter else ""
    if not bits:
        keys.translate(chosen_by, plain)
    elif not has_adapter:
        keys.cannot(chosen_by, "A quantized model trains only through an adapter.", plain)
    elif bits == 8:
        keys.differs(
            chosen_by, "The base is not quantized, so it takes twice the memory. method=qlora has 4 bits.", plain
        )
    elif bits == 4 and not is_dora:
        keys.translate(chosen_by, {"method": "qlora"})
    else:
        keys.cannot(chosen_by, "The only quantized method is LoRA on a base of 4 bits.", plain)


def adapter(keys: Keys, names: AdapterNames, rank: int | None, alpha: float | None, dropout: float | None) -> None:
    """The numbers are the trainer's defaults."""
    keys.copy_number(names.rank, "method.rank", rank)
    keys.copy_number("lora_alpha", "method.alpha", alpha)
    keys.copy_number("lora_dropout", "method.dropout", dropout)
    keys.copy(names.rslora, "method.rslora")
    if whole := keys.names(names.modules_to_save):
        keys.translate(names.modules_to_save, {"method.modules_to_save": whole})


def targets(keys: Keys, key: str, wanted: list[str] | None, stacks: str = "") -> None:
    """`wanted` is None for all linear layers. `stacks` is the key that names the experts' parameters."""
    parameters = keys.names(stacks)
    if any("experts" not in name for name in parameters):
        keys.cannot(stacks, "Of plain parameters, only the experts' can be adapted.")
    elif parameters:
        keys.translate(stacks, {"method.expert_rank": keys.ledger.settings.get("method.rank", 16)})
    if wanted is None:
        keys.translate(key, {}, "By default all linear layers of the blocks are adapted, and so are routed experts.")
        return
    if outside := [name for name in wanted if name in OUTSIDE_BLOCKS]:
        keys.cannot(key, f"No adapter goes on {' or '.join(outside)}. method.modules_to_save trains such layers whole.")
    if inside := [name for name in wanted if name not in outside] + ["experts"] * bool(parameters):
        keys.translate(key, {"method.targets": inside})


def targets_by_pattern(keys: Keys, key: str, stacks: str = "") -> None:
    """Translate a regular expression that only lists layers of every block. It is taken apart, and never run."""
    patterns = [_ANY_NUMBER.sub("#", str(keys.tree[key])).replace("\\.", ".").replace("(?:", "(").strip("^$")]
    is_short = len(patterns[0]) <= _LONGEST_PATTERN
    while is_short and len(patterns) < _MOST_CHOICES and any(map(_CHOICE.search, patterns)):
        patterns = [each for pattern in patterns for each in _with_one_choice_made(pattern)]
    found = [_IN_ALL_BLOCKS.fullmatch(part) for pattern in patterns for part in pattern.split("|")]
    if is_short and all(found):
        targets(keys, key, list(dict.fromkeys(match[1] for match in found if match)), stacks)
        keys.differs(key, "The pattern became the layers' names, which are adapted wherever a block has them.")
    else:
        keys.cannot(f"{key} {stacks}", "method.targets takes names, wildcards and ranges such as layers.8-15.")


def _with_one_choice_made(pattern: str) -> list[str]:
    if not (match := _CHOICE.search(pattern)):
        return [pattern]
    choices = match[1].split("|") + [""] * bool(match[2])
    return [pattern[: match.start()] + choice + pattern[match.end() :] for choice in choices]
