"""The merged language model's tensors, named and laid out as llama.cpp expects them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gguf
from torch import Tensor

from ftpipe.exporters.gguf.architecture import Architecture
from ftpipe.exporters.gguf.families.family import Family, Unsupported
from ftpipe.exporters.weights.merged_tensors import MergedTensors
from ftpipe.models.layers import text_modules
from ftpipe.weights.weight_mapping import Group

EMBEDDING = "token_embd.weight"
_SUFFIXES = (".weight", ".bias", ".scale")


@dataclass(frozen=True)
class Planned:
    """What one parameter becomes."""

    shapes: dict[str, tuple[int, ...]]
    make: Callable[[], dict[str, Tensor]]


def plan_tensors(merged: MergedTensors, architecture: Architecture) -> list[Planned]:
    base, family = merged.base, architecture.family
    key = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family.name)
    known, modules = gguf.get_tensor_name_map(key, architecture.config.num_hidden_layers), text_modules(base.model)
    planned = {}
    for group in base.groups:
        # A tied head goes by the embedding's name, which comes first. llama.cpp then uses that for both.
        parameter = base.aliases.get(group.first_parameter, [""])[0]
        # Left out are towers, and what transformers never loads, such as a draft head.
        if not parameter or parameter.rpartition(".")[0] not in modules:
            continue
        names = _names(parameter, family, known)
        blanks = _arranged(architecture, names, base.tensors[parameter])
        shapes = {name: tuple(blank.shape) for name, blank in blanks.items()}
        planned[parameter] = Planned(shapes, partial(_made, merged, group, architecture, names))
    if (divisors := family.rope_divisors(architecture.config)) is not None:
        name = "rope_freqs.weight"
        planned[name] = Planned({name: tuple(divisors.shape)}, lambda: {name: divisors})
    return list(planned.values())


def kind_of(name: str) -> str:
    """Return attn_q for blk.0.attn_q.weight."""
    return name.split(".")[2 if name.startswith("blk.") else 0]


def _names(parameter: str, family: Family, known: gguf.TensorNameMap) -> list[str]:
    plain = parameter.replace("language_model.", "")
    end = next((end for end in family.spellings if plain.endswith(f".{end}")), "")
    spelt = [plain.removesuffix(end) + each for each in family.spellings.get(end, [""])]
    names = [name for each in spelt if (name := known.get_name(each, try_suffixes=_SUFFIXES))]
    if len(names) != len(spelt):
        raise Unsupported(f"llama.cpp has no place for its {parameter}")
    return names


def _made(merged: MergedTensors, group: Group, architecture: Architecture, names: list[str]) -> dict[str, Tensor]:
    # Experts that the files hold apart are stacked here, as in loading.
    [tensor] = group.as_loaded(merged.__getitem__).values()
    return _arranged(architecture, names, tensor)


def _arranged(architecture: Architecture, names: list[str], tensor: Tensor) -> dict[str, Tensor]:
    parts = tensor.detach().chunk(len(names), -2) if len(names) > 1 else [tensor.detach()]
    arranged = partial(architecture.family.arranged, architecture.config)
    return {name: arranged(kind_of(name), part) for name, part in zip(names, parts, strict=True)}
