"""The `adapter` format: a PEFT adapter with its tokenizer. Writing it loads no model."""

import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ftpipe.exporters.format import MODEL_CARD, ExportInputs, ExportRecord, Format, python_usage
from ftpipe.exporters.logit_check import PRECISION_LIMITS, Check, Logits, NotRun, Reference
from ftpipe.exporters.transformers_4_compat import write_served_tokenizer
from ftpipe.pipeline.atomic_files import clone, files_under, read_json, write_json
from ftpipe.pipeline.errors import FtpipeError, first_line
from ftpipe.pipeline.progress import Reporter

# The most that vLLM's --max-lora-rank can be.
_HIGHEST_VLLM_RANK = 512


class AdapterFormat(Format):
    path, card_path = "adapter", f"adapter/{MODEL_CARD}"
    library, hub_priority = "peft", 2
    is_adapter = takes_images = True

    def spec(self, trained: ExportInputs) -> dict[str, Any]:
        # An adapter names its base.
        return {"the model's place": trained.base.place, "what its check lacks": _missing_for_check()}

    def write(self, trained: ExportInputs, path: Path, reporter: Reporter) -> None:
        assert trained.adapter_folder is not None
        for file in files_under(trained.adapter_folder):
            clone(file, path / file.relative_to(trained.adapter_folder))
        write_served_tokenizer(trained, path)
        # peft's model card is an empty form.
        (path / MODEL_CARD).unlink(missing_ok=True)
        config = read_json(path / "adapter_config.json") or {}
        config |= {"base_model_name_or_path": trained.base.place, "revision": trained.base.commit}
        # peft writes these sets in an order that differs from process to process.
        config |= {key: sorted(config[key]) for key in ("target_modules", "target_parameters") if config.get(key)}
        write_json(path / "adapter_config.json", config)
        write_json(path / "generation_config.json", trained.generation_config())

    def check(self, trained: ExportInputs, path: Path, reference: Reference, reporter: Reporter) -> Check:
        return reference.compare(lambda: adapter_logits(trained, path, reporter), PRECISION_LIMITS[trained.precision])

    def details(self, trained: ExportInputs, path: Path) -> ExportRecord:
        """List the adapter's features that vLLM rejects, following its `lora/peft_helper.py` and `lora/utils.py`."""
        config = read_json(path / "adapter_config.json") or {}
        obstacles = {
            "trained token rows": config.get("trainable_token_indices"),
            "DoRA": config.get("use_dora"),
            "modules_to_save": config.get("modules_to_save"),
            f"a rank above {_HIGHEST_VLLM_RANK}": config.get("r", 0) > _HIGHEST_VLLM_RANK,
        }
        return {"vllm_obstacles": [name for name, is_present in obstacles.items() if is_present]}

    def usage(self, *, is_chat: bool) -> str:
        return python_usage("peft", "AutoPeftModelForCausalLM", is_chat=is_chat)

    def note(self, exports: dict[str, ExportRecord], wanted: list[str], folder: Path, command: str) -> str:
        if not (obstacles := exports.get("adapter", {}).get("vllm_obstacles")):
            return ""
        refusal = f"vLLM cannot load this adapter, which has {' and '.join(obstacles)}."
        if merged := exports.get("merged", {}).get("path"):
            return f"{refusal} Serve {folder / merged} there."
        # The other formats stay, since the run may have settings that are refused without them.
        override = shlex.quote(f"export.formats=[{','.join([*wanted, 'merged'])}]")
        return f"{refusal} Serve the merged model there. To write it:\n  {command} {override}"


def adapter_logits(trained: ExportInputs, folder: Path, reporter: Reporter) -> Logits:
    """Load the exported adapter with peft, and return its logits on a few sample rows for verification."""
    if missing := _missing_for_check():
        raise NotRun(f"it needs {' and '.join(missing)}")
    import torch
    from peft import PeftModel

    from ftpipe.weights.base_weights import BaseWeights
    from ftpipe.weights.streamed_model import AsTrained, StreamedModel

    chat_tokens = trained.prompt_format.chat_token_ids
    base = BaseWeights.of(trained.base, trained.trust_remote_code, chat_tokens, torch.float32, reporter)
    if base.is_cut_to_text:
        raise NotRun("peft cannot load this MLX base")
    streamed = StreamedModel(base, AsTrained(base, trained.quantization))
    try:
        with torch.random.fork_rng(devices=[]):
            PeftModel.from_pretrained(streamed.model, folder, torch_device="cpu")
    except Exception as error:
        raise FtpipeError(f"peft cannot load it: {first_line(error)}") from error
    return streamed.logits(trained.prompt_format.probe, trained.processor_in(folder))


def _missing_for_check() -> list[str]:
    return [package for package in ("torch", "peft") if find_spec(package) is None]
