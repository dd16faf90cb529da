"""ftpipe's generator against transformers' batched `generate` with peft: answers' tokens a second, prompts included."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.comparing import OURS, save
from benchmarks.measuring import GSM8K, chat_row, read_gsm8k, write_rows
from benchmarks.training import MODEL
from ftpipe.backends.torch.tensor_ops import DTYPES
from ftpipe.data.sequences import Prompt
from ftpipe.training.generation_options import Sampling

Prompts = list[list[int]]
_SAMPLES = 8


def _with_transformers(model: Any, prompts: Prompts, sampling: Sampling, stops: list[int], batch: int) -> int:
    """Return the number of answers' tokens. Prompts are sorted by length, which spares padding."""
    drawing = {"do_sample": True, "temperature": sampling.temperature, "top_k": 0} if sampling.temperature else {}
    ordered, total = sorted(prompts, key=len), 0
    for first in range(0, len(ordered), batch):
        part = ordered[first : first + batch]
        width = len(part[-1])
        ids = torch.tensor([[stops[0]] * (width - len(each)) + each for each in part], device=model.device)
        mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in part], device=model.device)
        limits = {"max_new_tokens": sampling.max_new_tokens, "eos_token_id": stops, "pad_token_id": stops[0]}
        for row in model.generate(input_ids=ids, attention_mask=mask, **limits, **drawing)[:, width:].tolist():
            total += next((at for at, token in enumerate(row, 1) if token in stops), len(row))
    return total


def _with_ftpipe(loaded: Any, prompts: Prompts, sampling: Sampling) -> int:
    # As after a training step, so that what it derives from the weights counts too.
    loaded.backend._generator.forget_weights()
    asked = list(map(Prompt.of, prompts))
    return sum(len(each.tokens) for each in loaded.stream(asked, sampling, range(len(prompts))))


def compare_generation(model: str, rows: list[dict[str, Any]], settings: list[str], limit: int, rounds: int) -> str:
    """Train an adapter for a step, let both answer the rows' questions in turns, and return the table."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import ftpipe
    from ftpipe.open_model import open_run

    lines = ["| Workload | Generator | Tokens/s (range) | Against transformers' best |", "|---|---|---|---|"]
    with tempfile.TemporaryDirectory() as scratch:
        places = [
            f"data.path={write_rows(Path(scratch, 'rows.jsonl'), rows)}",
            f"cache={scratch}",
            f"model.name={model}",
        ]
        record = ftpipe.run([*places, *settings, f"output={scratch}/run", "train.max_steps=1", "data.eval_rows=0"])
        base = AutoModelForCausalLM.from_pretrained(model, dtype=DTYPES[record["precision"]]).to(record["device"])
        peer = PeftModel.from_pretrained(base, f"{scratch}/run/adapter", autocast_adapter_dtype=False).eval()
        tokenizer, stops = AutoTokenizer.from_pretrained(f"{scratch}/run/adapter"), record["tokens"]["stop_token_ids"]
        asked = [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"] for row in rows]
        sampled = [prompt for prompt in asked[: len(asked) // _SAMPLES] for _ in range(_SAMPLES)]
        workloads = {f"{_SAMPLES} samples": (sampled, Sampling(limit, 1.0)), "greedy": (asked, Sampling(limit))}
        with open_run(f"{scratch}/run", []) as run, run.loaded() as loaded:
            loaded.backend.check_generation(0)
            for name, (prompts, sampling) in workloads.items():
                contenders: dict[str, Callable[[], int]] = {OURS: partial(_with_ftpipe, loaded, prompts, sampling)}
                for batch in (len(prompts), len(prompts) // 2):
                    contenders[f"batch {batch}"] = partial(_with_transformers, peer, prompts, sampling, stops, batch)
                speeds = _in_turns(contenders, rounds)
                save(f"generation, {name}", speeds)
                best = max(median(own) for each, own in speeds.items() if each != OURS)
                for each, own in speeds.items():
                    spread = f" ({min(own):,.0f}–{max(own):,.0f})" * (len(own) > 1)
                    cells = [name, each] if each == OURS else ["", f"transformers, {each}"]
                    lines.append(f"| {' | '.join(cells)} | {median(own):,.0f}{spread} | {median(own) / best:.2f}× |")
    return "\n".join(lines)


def _in_turns(contenders: dict[str, Callable[[], int]], rounds: int) -> dict[str, list[float]]:
    """All run in the first round. Later rounds repeat ftpipe and the fastest of the others."""
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        others = [name for name in contenders if name != OURS]
        for name in [OURS, max(others, key=lambda name: speeds[name][0])] if number else contenders:
            started = time.perf_counter()
            speeds[name].append((tokens := contenders[name]()) / (time.perf_counter() - started))
            print(f"{name}: {tokens:,} tokens, {speeds[name][-1]:,.0f} a second", file=sys.stderr, flush=True)
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, default=GSM8K, help="the folder with gsm8k_test.jsonl")
    parser.add_argument("--answers", type=int, default=64)
    parser.add_argument("--max-new-tokens", type=int, default=192)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    options = parser.parse_args()
    questions = read_gsm8k(options.gsm8k, "test")[: options.answers]
    rows = [chat_row(each["question"], each["answer"]) for each in questions]
    settings = ["device=cpu", f"device.precision={options.precision}"]
    print(compare_generation(MODEL, rows, settings, options.max_new_tokens, options.rounds))


if __name__ == "__main__":
    main()
