"""Ollama's built-in renderers, for a family in which it ignores a Modelfile's template."""

from dataclasses import dataclass

from ftpipe.data.chat.rendering import QUESTION
from ftpipe.exporters.gguf.prompting import Prompting, conversation
from ftpipe.exporters.ollama.layout import Layout, SystemPlace, layout_of
from ftpipe.pipeline.errors import InputError


@dataclass(frozen=True)
class BuiltIn:
    renderer: str
    # It also decides whether the renderer asks for a thought.
    parser: str
    # The first Ollama that writes this.
    since: tuple[int, ...]
    bos: str
    # After BOS.
    layout: Layout


def _gemma4(renderer: str, since: tuple[int, ...], *, thinks: bool = False, prefill: str = "") -> BuiltIn:
    asks, answers, end = "<|turn>user\n", "<|turn>model\n", "<turn|>\n"
    instructs = "<|turn>system\n" + ("<|think|>\n" if thinks else "")
    system = SystemPlace(instructs, end + asks, is_late=False, is_trimmed=True)
    layout = Layout(
        instructs + end + asks if thinks else asks, system, end + answers, end + asks, end + answers + prefill
    )
    return BuiltIn(renderer, "gemma4" if thinks else "gemma4-no-thinking", since, "<bos>", layout)


# By llama.cpp's name for the family.
_BUILT_IN = {
    "gemma4": [
        _gemma4("gemma4", (0, 20, 7)),
        _gemma4("gemma4", (0, 20, 7), thinks=True),
        # The larger models' template begins an answer with an empty thought.
        _gemma4("gemma4-large", (0, 21, 0), prefill="<|channel>thought\n<channel|>"),
    ]
}


def ignores_templates(prompting: Prompting) -> bool:
    return prompting.family is not None and prompting.family.name in _BUILT_IN


def built_in_for(prompting: Prompting) -> BuiltIn | None:
    """Return the renderer that prompts as training does, or None where Ollama takes a template."""
    if prompting.family is None or not ignores_templates(prompting):
        return None
    layout, sample = layout_of(prompting), prompting.text(conversation(QUESTION))
    for each in _BUILT_IN[prompting.family.name]:
        if each.layout == layout and sample.startswith(each.bos):
            return each
    raise InputError(
        f"Ollama prompts every {prompting.family.name} model in its own way, which this chat template does not follow. "
        "Train with the instruct model's template, or use export.formats=[gguf] with llama.cpp."
    )
