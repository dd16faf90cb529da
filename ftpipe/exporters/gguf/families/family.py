"""The seam between the GGUF writer and a family. Cached runs import every family, so none imports torch early."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

# Keys of the GGUF file, less the family's name that stands before each.
Values = dict[str, int | float | str | list[int] | list[bool]]


class Unsupported(Exception):
    """ftpipe cannot write this model as GGUF. The text names the part that it cannot."""


@dataclass(frozen=True)
class Family:
    """Each function takes the language model's config."""

    # llama.cpp's name for it.
    name: str
    # Refuses what llama.cpp would compute differently.
    values: Callable[[Any], Values]
    # Also takes a tensor's kind, such as attn_q, and the tensor, which may be without data.
    arranged: Callable[[Any, str, "Tensor"], "Tensor"] = lambda config, kind, tensor: tensor
    # What divides each of the rope's frequencies, where no key can say it.
    rope_divisors: Callable[[Any], "Tensor | None"] = lambda config: None
    # Ends of parameter names, with how the gguf package's map spells them. Several spellings share the rows evenly.
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # A tokenizer that llama.cpp has for this family alone: SentencePiece's pieces, merged by rank, always after BOS.
    own_tokenizer: str | None = None
    # Special tokens by which llama.cpp and Ollama find thoughts and calls, so that they must stay in an answer's text.
    shown_tokens: tuple[str, ...] = ()


def require(config: Any, key: str, usual: Any) -> None:
    value = getattr(config, key, None)
    if (value or None) != (usual or None):
        raise Unsupported(f"its config has {key}={value}")
