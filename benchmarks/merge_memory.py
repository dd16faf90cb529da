"""Peak memory while `merged` is written and checked, for random Llama models that differ only in depth."""

import json
import resource
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.comparing import save
from benchmarks.measuring import run_worker

_DEPTHS = 4, 22
_SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
_RANK = 16


def _make(folder: Path, depth: int) -> dict[str, Any]:
    """A bf16 base, and a LoRA checkpoint for all its blocks' linear layers."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    from ftpipe.models.safetensors_writer import write_tensors

    config = LlamaConfig.from_dict({**_SHAPE, "num_hidden_layers": depth})
    config.save_pretrained(folder / "base")
    with torch.device("meta"):
        blanks = {name: each.bfloat16() for name, each in LlamaForCausalLM(config).state_dict().items()}
    noise = (torch.randn(max(each.numel() for each in blanks.values())) * 0.02).bfloat16()
    write_tensors(folder / "base" / "model.safetensors", blanks, lambda name: noise[: blanks[name].numel()])
    learned = {}
    for name in (name for name in blanks if name.endswith("_proj.weight")):
        outputs, inputs = blanks[name].shape
        learned[name.replace(".weight", ".lora_A.weight")] = torch.randn(_RANK, inputs) * 0.01
        learned[name.replace(".weight", ".lora_B.weight")] = torch.randn(outputs, _RANK) * 0.01
    save_file(learned, folder / "weights.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"lora_alpha": 2 * _RANK}))
    return {"model_mb": sum(each.nbytes for each in blanks.values()) / 2**20}


def _export(folder: Path) -> dict[str, Any]:
    import importlib

    from ftpipe.data.probe_rows import ProbeRow
    from ftpipe.data.prompt_format import PromptFormat
    from ftpipe.exporters.format import ExportInputs
    from ftpipe.exporters.merged import merged_logits, write_merged
    from ftpipe.exporters.settings import ExportSettings
    from ftpipe.models.files import find_model
    from ftpipe.models.settings import ModelSettings
    from ftpipe.pipeline.cache_store import Store
    from ftpipe.reports.console import Display

    def peak_mb() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    for library in ("ftpipe.weights.streamed_model", "transformers.models.llama.modeling_llama"):
        importlib.import_module(library)
    reporter, peaks = Display("error"), {"libraries_mb": peak_mb()}
    trained = ExportInputs(
        base=find_model(ModelSettings(name=str(folder / "base")), Store(folder / "cache", reporter)),
        precision="bf16",
        weights_file=folder / "weights.safetensors",
        adapter_folder=folder,
        prompt_format=PromptFormat(
            tokenizer_folder=folder / "no tokenizer",
            stop_token_ids=[2],
            chat_token_ids=[],
            probe=[ProbeRow(list(range(64)), list(range(56, 64)))] * 2,
            is_chat=False,
        ),
        settings=ExportSettings(),
    )
    write_merged(trained, folder / "merged", reporter)
    peaks["written_mb"] = peak_mb()
    merged_logits(trained, folder / "merged", reporter)
    return {**peaks, "checked_mb": peak_mb()}


def main() -> None:
    if sys.argv[1:]:
        task = json.loads(Path(sys.argv[1], "task.json").read_text())
        result = _make(Path(task["folder"]), task["depth"]) if "depth" in task else _export(Path(task["folder"]))
        Path(sys.argv[1], "result.json").write_text(json.dumps(result))
        return
    results: dict[int, dict[str, Any]] = {}
    for depth in _DEPTHS:
        with tempfile.TemporaryDirectory() as folder:
            for task in ({"depth": depth}, {}):
                results.setdefault(depth, {}).update(run_worker("benchmarks.merge_memory", {"folder": folder, **task}))
                if "failed" in results[depth]:
                    sys.exit(results[depth]["failed"])
    save("merge_memory", results)
    print(
        "| Blocks | Model, MB | Libraries, MB | Peak once written, MB | Peak once checked, MB |\n|---|---|---|---|---|"
    )
    for depth, each in results.items():
        sizes = [f"{each[f'{name}_mb']:,.0f}" for name in ("model", "libraries", "written", "checked")]
        print(f"| {depth} | {' | '.join(sizes)} |")


if __name__ == "__main__":
    main()
