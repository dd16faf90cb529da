import re
from dataclasses import dataclass
from typing import Literal

from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.settings import CONTENT, RUNTIME, setting

Format = Literal["adapter", "merged", "gguf", "ollama"]
Quantization = Literal[
    "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k"
]
# Where each format is in a run folder, in the order of writing.
PATHS = {"adapter": "adapter", "merged": "merged", "gguf": "model.gguf", "ollama": "Modelfile"}
# Left from an earlier export, such a file would be loaded in place of the new model.
MODEL_FILE = re.compile(r"(adapter_)?config\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


@dataclass(frozen=True)
class ExportSettings:
    formats: list[Format] | None = setting(
        None,
        "What to write; `ollama` implies `gguf`. Unset: `adapter`, or `merged` where the method has no adapter.",
        "export",
    )
    precision: Literal["fp32", "bf16", "fp16"] | None = setting(
        None, "The float format of `merged`. Unset: the run's precision.", "export"
    )
    quantization: Quantization = setting(
        "q8_0", "The GGUF file's number format. Those with a `k` need llama.cpp's `llama-quantize`.", "export"
    )
    converter: str | None = setting(
        None,
        "llama.cpp's `convert_hf_to_gguf.py`, to write the GGUF file of a family that ftpipe cannot.",
        CONTENT,
        in_recipes=False,
    )
    ollama_name: str | None = setting(
        None, "Also registers the model with the local Ollama, under this name.", RUNTIME, in_recipes=False
    )
    hub_repo: str | None = setting(
        None, "Uploads the exports to this Hub repository, as `owner/name`.", RUNTIME, in_recipes=False
    )
    hub_public: bool = setting(False, "Lets everyone see that repository.", RUNTIME, in_recipes=False)

    @property
    def wanted(self) -> list[str]:
        """The formats with those that they imply, in the order of writing."""
        named = self.formats or []
        return [name for name in PATHS if name in named or (name == "gguf" and "ollama" in named)]

    def refuse_idle(self) -> None:
        formats = {"precision": "merged", "quantization": "gguf", "converter": "gguf", "ollama_name": "ollama"}
        for name, needed in formats.items():
            if getattr(self, name) != getattr(ExportSettings, name) and needed not in self.wanted:
                raise InputError(f"export.{name} has no effect without {needed}. Add that to export.formats.")
        if self.hub_public and self.hub_repo is None:
            raise InputError("export.hub_public has no effect without export.hub_repo. Add that, or remove it.")
