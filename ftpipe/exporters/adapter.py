"""The `adapter` format: a PEFT adapter with its tokenizer. Writing it loads no model."""

import os
import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ftpipe.exporters.format import MODEL_CARD, ExportInputs, ExportRecord, Format
from ftpipe.exporters.logit_check import PRECISION_LIMITS, Check, Logits, NotRun, Reference
from ftpipe.exporters.servers.answer_check import check_tokenizer
from ftpipe.exporters.transformers_4_compat import write_served_tokenizer
from ftpipe.exporters.usage import adapter_usage
from ftpipe.pipeline.atomic_files import clone, files_under, read_json, write_json
from ftpipe.pipeline.errors import FtpipeError, first_line
from ftpipe.pipeline.progress import Reporter

# The most that vLLM's --max-lora-rank can be.
_HIGHEST_VLLM_RANK = 512
# The families that vLLM marks with `is_3d_moe_weight`. For others, it needs options that say how the adapter is stored.
_STACKED_IN_VLLM = ("gemma4", "gpt_oss", "qwen3_5_moe", "qwen3_vl_moe", "qwen3_omni_moe")


class AdapterFormat(Format):
    path, card_path = "adapter", f"adapter/{MODEL_CARD}"
    library, hub_priority = "peft", 2
    is_adapter = takes_images = True

    def spec(self, trained: ExportInputs) -> dict[str, Any]:
        # An adapter names its base.
        return {"the model's place": base_name(trained), "what its check lacks": _missing_for_check()}

    def write(self, trained: ExportInputs, path: Path, reporter: Reporter) -> None:
        assert trained.adapter_folder is not None
        for file in files_under(trained.adapter_folder):
            clone(file, path / file.relative_to(trained.adapter_folder))
        write_served_tokenizer(trained, path)
        # peft's model card is an empty form.
        (path / MODEL_CARD).unlink(missing_ok=True)
        config = read_json(path / "adapter_config.json") or {}
        config |= {"base_model_name_or_path": base_name(trained), "revision": trained.base.commit}
        # peft writes these sets in an order that differs from process to process.
        config |= {key: sorted(config[key]) for key in ("target_modules", "target_parameters") if config.get(key)}
        write_json(path / "adapter_config.json", config)
        write_json(path / "generation_config.json", trained.generation_config())
        if not trained.base.commit and not (trained.project / (name := base_name(trained))).exists():
            link = shlex.join(["ln", "-s", trained.base.place, str(trained.project / name)])
            reporter.info(f"  The adapter calls its base {name}, to hold no local path. For peft to find it: {link}")

    def check(self, trained: ExportInputs, path: Path, reference: Reference, reporter: Reporter) -> Check:
        def reload() -> Logits:
            check_tokenizer(trained, path)
            return adapter_logits(trained, path, reporter)

        return reference.compare(reload, PRECISION_LIMITS[trained.precision])

    def details(self, trained: ExportInputs, path: Path) -> ExportRecord:
        """List the adapter's features that vLLM rejects, following its `lora` package."""
        config = read_json(path / "adapter_config.json") or {}
        ranks = [config.get("r", 0), *(config.get("rank_pattern") or {}).values()]
        family = trained.base.config.get("model_type", "")
        obstacles = {
            "trained token rows": config.get("trainable_token_indices"),
            "DoRA": config.get("use_dora"),
            "modules_to_save": config.get("modules_to_save"),
            f"a rank above {_HIGHEST_VLLM_RANK}": max(ranks) > _HIGHEST_VLLM_RANK,
            "stacked experts": config.get("target_parameters") and not family.startswith(_STACKED_IN_VLLM),
        }
        return {"vllm_obstacles": [name for name, is_present in obstacles.items() if is_present]}

    def usage(self, trained: ExportInputs, path: Path) -> str:
        return adapter_usage(trained, path)

    def note(self, exports: dict[str, ExportRecord], wanted: list[str], folder: Path, command: str) -> str:
        if not (obstacles := exports.get("adapter", {}).get("vllm_obstacles")):
            return ""
        refusal = f"vLLM cannot load this adapter, which has {' and '.join(obstacles)}."
        if merged := exports.get("merged", {}).get("path"):
            return f"{refusal} Serve {folder / merged} there."
        # The other formats stay, since the run may have settings that are refused without them.
        override = shlex.quote(f"export.formats=[{','.join([*wanted, 'merged'])}]")
        return f"{refusal} Serve the merged model there. To write it:\n  {command} {override}"


def base_name(trained: ExportInputs) -> str:
    """Return the base's Hub id, or else a path to it from the project's folder that gives away no other folder."""
    if trained.base.commit:
        return trained.base.place
    base, project = Path(trained.base.place).resolve(), trained.project.resolve()
    shared = next((folder for folder in (project, *project.parents) if base.is_relative_to(folder)), None)
    # A path that climbs this far spells out the absolute one, or a user's name.
    if shared is None or shared in (shared.parent, Path.home().parent):
        return f"./{base.name}"
    # The dot keeps it from being taken for a Hub id.
    return f"./{Path(os.path.relpath(base, project)).as_posix()}"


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
