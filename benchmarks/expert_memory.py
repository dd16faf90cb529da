"""The memory that a random mixture of experts of 1B parameters takes under QLoRA, against bf16 LoRA."""

import gc
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.measuring import own_peak_mb, run_worker
from benchmarks.random_models import random_model
from ftpipe.backends.model_job import Job
from ftpipe.backends.torch.backend import TorchBackend
from ftpipe.hardware.memory import release_memory
from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.methods.settings import MethodSettings
from ftpipe.models.library_setup import without_hub_kernels

_SHAPE = {"hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 8, "num_key_value_heads": 2}
_SHAPE |= {"head_dim": 128, "num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 384}
_SHAPE |= {"vocab_size": 32768}


def _tensor_bytes() -> int:
    """Add up every tensor that is alive, wherever it is kept, so that no scale or stray copy is missed."""
    release_memory()
    storages = [each.untyped_storage() for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    return sum({each.data_ptr(): each.nbytes() for each in storages if each.device.type == "cpu"}.values())


def _work(folder: Path) -> None:
    task = json.loads((folder / "task.json").read_text())
    model = Path(task["model"])
    job = Job(
        model_name=str(model),
        model_folder=model,
        trust_remote_code=False,
        tokenizer_folder=model,
        stop_token_ids=[0],
        chat_token_ids=[],
        template_is_foreign=False,
        longest=64,
        sample_tokens=np.arange(64),
        method=MethodSettings(task["method"]),
        device=Device("cpu", "bf16"),
        settings=DeviceSettings(),
        seed=0,
        # Without the optimizer's state.
    )
    backend = TorchBackend(job)
    (folder / "result.json").write_text(
        json.dumps({"bytes": _tensor_bytes(), "peak_mb": own_peak_mb(), **backend.info()})
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = random_model(Path(scratch), "qwen3_moe", _SHAPE)
        results = {name: run_worker(__spec__.name, {"model": model, "method": name}) for name in ("lora", "qlora")}
    print("| Method | Weights and adapter, MB | Against bf16 LoRA | In 4 bits |\n|---|---|---|---|")
    for name, result in results.items():
        if "failed" in result:
            sys.exit(result["failed"])
        share = result["four_bit_parameters"] / (result["parameters"] - result["trainable_parameters"])
        size = result["bytes"]
        print(f"| {name} | {size / 1e6:,.0f} | {size / results['lora']['bytes']:.1%} | {share:.1%} |")
    print(f"\n{result['parameters']:,} parameters. Loading for QLoRA peaks at {result['peak_mb']:,.0f} MB.")


if __name__ == "__main__":
    with without_hub_kernels():
        _work(Path(sys.argv[1])) if len(sys.argv) > 1 else main()
