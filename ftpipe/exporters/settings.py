"""The `export` settings, and the table of export formats."""

from dataclasses import dataclass
from typing import Literal

from ftpipe.methods.settings import METHODS
from ftpipe.pipeline.setting_declarations import CONTENT, RUNTIME, Condition, setting
from ftpipe.pipeline.unused_settings import not_with, with_value

# In the order of writing. The classes are named and not imported, since they import these settings.
FORMATS = {
    "adapter": "ftpipe.exporters.adapter:AdapterFormat",
    "merged": "ftpipe.exporters.merged:MergedFormat",
    "gguf": "ftpipe.exporters.gguf.export:GgufFormat",
    "ollama": "ftpipe.exporters.ollama.export:OllamaFormat",
}
Quantization = Literal[
    "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k"
]
_TRAINS_AN_ADAPTER = with_value(
    "method.name",
    *(name for name, each in METHODS.items() if each.has_adapter),
    for_values=("adapter",),
    because=": it asks for an adapter, and this method trains none",
    fix="use export.formats=[merged]",
)
_UPLOADS = not_with("export.hub_repo", None, fix="add that")


def _format(name: str, *implying: str) -> Condition:
    """Return the rule that a setting applies only when export.formats includes one of these formats."""
    return Condition("export.formats", f"without {name}", f"use export.formats=[{name}]", allowed=(name, *implying))


def default_format(*, has_adapter: bool) -> str:
    return "adapter" if has_adapter else "merged"


@dataclass(frozen=True)
class ExportSettings:
    formats: list[str] | None = setting(
        None,
        "The formats to export. `ollama` also writes `gguf`. Unset: `adapter`, or `merged` if the method has no "
        "adapter.",
        "export",
        choices=tuple(FORMATS),
        needs=[_TRAINS_AN_ADAPTER],
    )
    precision: Literal["fp32", "bf16", "fp16"] | None = setting(
        None,
        "The precision of the weights in the `merged` export. Unset: the run's precision.",
        "export",
        needs=[_format("merged")],
    )
    quantization: Quantization = setting(
        "q8_0",
        "The GGUF file's quantization. The types with a `k` need llama.cpp's `llama-quantize`.",
        "export",
        needs=[_format("gguf", "ollama")],
    )
    converter: str | None = setting(
        None,
        "The path of llama.cpp's `convert_hf_to_gguf.py`, for model families that ftpipe's own GGUF writer does not "
        "support.",
        CONTENT,
        needs=[_format("gguf", "ollama")],
        in_recipes=False,
    )
    ollama_name: str | None = setting(
        None,
        "Also registers the model with the local Ollama, under this name.",
        RUNTIME,
        needs=[_format("ollama")],
        in_recipes=False,
    )
    hub_repo: str | None = setting(
        None, "Uploads the exports to this Hub repository, as `owner/name`.", RUNTIME, in_recipes=False
    )
    hub_public: bool = setting(
        False,
        "Makes the Hub repository public.",
        RUNTIME,
        needs=[_UPLOADS],
        in_recipes=False,
    )
    hub_system_prompt: bool = setting(
        False,
        "Agrees to upload the system prompt, and any text in `data.template_args`, as part of the chat template.",
        RUNTIME,
        needs=[_UPLOADS],
        in_recipes=False,
        neutral=False,
    )
    hub_replace: bool = setting(
        False,
        "Lets an upload replace the model that ftpipe uploaded for another run, and changes made on the Hub since.",
        RUNTIME,
        needs=[_UPLOADS],
        in_recipes=False,
        neutral=False,
    )
