"""Which of llama.cpp's families a model belongs to."""

from dataclasses import dataclass
from typing import Any

from ftpipe.exporters.gguf.families import gemma3, gemma4, llama, qwen, qwen3_5
from ftpipe.exporters.gguf.families.family import Family, Unsupported, Values

# By the language model's type.
_FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": qwen.QWEN_2,
    "qwen3": qwen.QWEN_3,
    "qwen3_moe": qwen.QWEN_3_MOE,
    "qwen3_5_text": qwen3_5.QWEN_3_5,
    "qwen3_5_moe_text": qwen3_5.QWEN_3_5_MOE,
    "gemma3_text": gemma3.GEMMA_3,
    "gemma4_text": gemma4.GEMMA_4,
    "gemma4_unified_text": gemma4.GEMMA_4,
}
# Multimodal models whose language model runs alone, unchanged.
_WRAPPERS = ("mistral3", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_unified")
_IN_WORDS = "Llama, Mistral, Qwen 2, 3 or 3.5, or Gemma 3 or 4"


@dataclass(frozen=True)
class Architecture:
    family: Family
    # The language model's config.
    config: Any
    values: Values


def architecture_of(whole: Any) -> Architecture:
    config = whole.get_text_config()
    if config.model_type not in _FAMILIES or whole.model_type not in (config.model_type, *_WRAPPERS):
        raise Unsupported(f"its family is {whole.model_type}, not {_IN_WORDS}")
    family = _FAMILIES[config.model_type]
    return Architecture(family, config, family.values(config))


def family_of(config: dict[str, Any]) -> Family | None:
    """Look a config.json up, without transformers. The options that it holds are not judged."""
    own = config.get("model_type", "")
    return _FAMILIES.get((config.get("text_config") or {}).get("model_type", own)) or _FAMILIES.get(f"{own}_text")
