"""What export formats are given."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ftpipe.data.chat.serving import served_template
from ftpipe.exporters.settings import ExportSettings
from ftpipe.models.files import ModelFiles
from ftpipe.models.processor import ProcessorFiles
from ftpipe.models.quantized import FourBitFormat, Quantization, four_bit_format
from ftpipe.pipeline.files import read_json
from ftpipe.training.token_info import ProbeRow


@dataclass(frozen=True)
class ChatTemplate:
    """The template in use, which is known before training."""

    base: ModelFiles
    trust_remote_code: bool
    tokenizer_folder: Path
    template_date: str
    settings: ExportSettings


@dataclass(frozen=True)
class ExportInputs:
    """What training left, as exporters need it."""

    base: ModelFiles
    trust_remote_code: bool
    precision: str
    weights_file: Path
    adapter_folder: Path | None
    tokenizer_folder: Path
    stop_token_ids: list[int]
    chat_token_ids: list[int]
    probe: list[ProbeRow]
    system: str | None
    is_chat: bool
    template_date: str
    settings: ExportSettings
    # The device's 4-bit format, if the method quantizes the base.
    four_bit_format: FourBitFormat | None = None
    double_quant: bool = True
    legacy_experts: bool = False
    template_args: dict[str, Any] = field(default_factory=dict)
    has_tools_as_text: bool = False

    def processor_in(self, folder: Path) -> ProcessorFiles:
        """Return an export's own processor, so that the check covers it too."""
        return ProcessorFiles(folder.name, folder, self.base.config, trust_remote_code=self.trust_remote_code)

    @property
    def quantization(self) -> Quantization | None:
        """Return how training quantized the base while loading it, if it was not stored so."""
        if four_bit_format(self.base.config) or not self.four_bit_format:
            return None
        return Quantization(self.four_bit_format, self.precision, self.double_quant, self.legacy_experts)

    def served_template(self, tokenizer: Any, *, with_system: bool = True) -> Any:
        """Return the template with which other programs prompt as training did."""
        if not self.is_chat:
            return tokenizer.chat_template
        system = self.system if with_system else None
        return served_template(
            tokenizer, self.template_date, system, self.template_args, has_tools_as_text=self.has_tools_as_text
        )

    def generation_config(self) -> dict[str, Any]:
        """Return the base model's generation config, with the stop tokens that training taught in front."""
        config = read_json(self.base.folder / "generation_config.json") or {}
        config.pop("_from_model_config", None)
        model = {**(self.base.config.get("text_config") or {}), **self.base.config}
        own = config.get("eos_token_id", model.get("eos_token_id"))
        stops = list(dict.fromkeys([*self.stop_token_ids, *([own] if isinstance(own, int) else own or [])]))
        return {**config, "eos_token_id": stops[0] if len(stops) == 1 else stops}
