"""ftpipe against TRL's SFTTrainer on SmolVLM and drawn pictures, over three epochs, from an empty cache."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.comparing import OURS, save
from benchmarks.measuring import run_worker, write_rows
from scripts.draw_dials import FOLDER

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_EPOCHS, _LR, _TILE = 3, 2e-4, 512
# The language model's layers alone, as in ftpipe, so that TRL needs no backward pass through the tower either.
_TARGETS = r".*text_model.*\.(q|k|v|o|gate|up|down)_proj"


def _with_ftpipe(task: dict[str, Any], folder: Path) -> dict[str, Any]:
    import ftpipe

    settings = f"model.name={MODEL} device=cpu device.precision={task['precision']} train.batch_size={task['batch']}"
    settings += f" train.lr={_LR} train.epochs={_EPOCHS} train.schedule=constant data.eval_rows=0 until=train"
    settings += "" if task["tiles"] else f" data.max_pixels={_TILE**2}"
    ftpipe.run([f"data.path={task['data']}", f"cache={folder}/cache", f"output={folder}/run", *settings.split()])
    steps = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    return {"seconds": sum(step["seconds"] for step in steps), "steps": len(steps)}


def _with_trl(task: dict[str, Any], folder: Path) -> dict[str, Any]:
    import torch
    from datasets import Dataset, Image
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import SFTConfig, SFTTrainer

    rows = [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
            "image": row["image"],
        }
        for row in map(json.loads, Path(task["data"]).read_text().splitlines())
    ]
    in_bf16, one_tile = task["precision"] == "bf16", {"do_image_splitting": False, "size": {"longest_edge": _TILE}}
    settings = {
        "per_device_train_batch_size": task["at_once"],
        "gradient_accumulation_steps": task["batch"] // task["at_once"],
        "gradient_checkpointing": False,
        "num_train_epochs": _EPOCHS,
        "learning_rate": _LR,
        "lr_scheduler_type": "constant",
        "max_length": None,
        "save_strategy": "no",
    }
    trainer = SFTTrainer(
        model=AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.bfloat16 if in_bf16 else torch.float32),
        args=SFTConfig(str(folder / "run"), bf16=in_bf16, use_cpu=True, report_to=[], **settings),
        train_dataset=Dataset.from_list(rows).cast_column("image", Image()),
        processing_class=AutoProcessor.from_pretrained(MODEL, **({} if task["tiles"] else one_tile)),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules=_TARGETS),
    )
    started = time.perf_counter()
    steps = trainer.train().global_step
    return {"seconds": time.perf_counter() - started, "steps": steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=24)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tiles", action="store_true", help="cut each image into the model's usual 17 tiles")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16")
    parser.add_argument("worker", nargs="?", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if folder := options.worker:
        task = json.loads((folder / "task.json").read_text())
        (folder / "result.json").write_text(json.dumps((_with_trl if task["at_once"] else _with_ftpipe)(task, folder)))
        return
    rows = [json.loads(line) for line in (FOLDER / "train.jsonl").read_text().splitlines()[: options.images]]
    contenders = {OURS: 0, **{f"TRL, batch {each} × {options.batch // each}": each for each in (options.batch, 1)}}
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in contenders}

    def typical(name: str, figure: str) -> float:
        return float(median(run[figure] for run in results[name]))

    def best_of_trl() -> str:
        return min(list(results)[1:], key=lambda name: results[name][0]["seconds"])

    with tempfile.TemporaryDirectory() as scratch:
        data = write_rows(Path(scratch, "rows.jsonl"), [{**row, "image": str(FOLDER / row["image"])} for row in rows])
        common = {"data": data, "precision": options.precision, "batch": options.batch, "tiles": options.tiles}
        for number in range(options.rounds):
            for name in [OURS, best_of_trl()] if number else contenders:
                if "failed" in (result := run_worker("benchmarks.images", {**common, "at_once": contenders[name]})):
                    sys.exit(result["failed"])
                results[name].append(result)
                print(f"{name}: {result['steps']} steps in {result['seconds']:.1f} s", file=sys.stderr, flush=True)
    save("images", results)
    print("| Trainer | Steps, s | Against TRL's best | Whole command, s | Against it | Peak MB |\n" + "|---" * 6 + "|")
    for name in results:
        times = [(typical(name, each), typical(best_of_trl(), each)) for each in ("seconds", "wall_seconds")]
        cells = " | ".join(f"{own:.1f} | {best / own:.2f}×" for own, best in times)
        print(f"| {name} | {cells} | {typical(name, 'peak_mb'):,.0f} |")


if __name__ == "__main__":
    main()
