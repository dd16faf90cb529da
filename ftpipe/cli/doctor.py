"""List the devices, packages and programs here, and check each device against the CPU. Nothing is downloaded."""

import json
import multiprocessing
import platform
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ftpipe.backends.compatibility import FRAMEWORKS
from ftpipe.cli.arguments import subcommand_parser
from ftpipe.commands.run import run_once
from ftpipe.exporters.logit_check import PASSED
from ftpipe.hardware.devices import ACCELERATORS, DEVICES, FALLBACK, DeviceInfo
from ftpipe.hardware.selection import fastest_precision
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.models.library_setup import quiet_libraries, without_hub_kernels
from ftpipe.models.toy_model import write_toy_family, write_toy_model
from ftpipe.pipeline.errors import first_line
from ftpipe.pipeline.package_versions import NEWEST_TESTED_TORCH, is_untested_torch, package_versions, version_of
from ftpipe.pipeline.progress import count, duration
from ftpipe.reports.run_metrics import RunMetrics

# By precision, the largest relative difference between a step's loss and the loss on the CPU in fp32.
_LIMITS = {"fp32": 1e-3, "fp16": 5e-3, "bf16": 2e-2}
# Where a device's 4-bit format is not the CPU's, the two start from different weights.
_LIMIT_ACROSS_FORMATS = 0.05
# In tokens. It exceeds both the integers that bf16 holds exactly and the tiles of attention kernels.
_LONG_ROW = 1100
_EXPORTS = "until=export", "export.formats=[adapter,merged]"
_GRPO = "objective=grpo", "objective.rewards=['FOLDER/rewards.py:spread']", "objective.samples=4"
_REWARD = "def spread(completions, **_):\n    return [sum(each.encode()) % 7 for each in completions]\n"
_FAMILIES: dict[str, dict[str, Any]] = {
    # Every expert is active, since rounding would send some tokens to other experts than on the CPU.
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 16),
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 4),
    },
    "mistral": {"sliding_window": 24},
}
_PACKAGES = ("datasets", "hydra-core", "deepspeed", "triton", "habana-torch-plugin", "gguf")
_PROGRAMS = ("nvidia-smi", "hl-smi", "c++", "llama-server", "llama-quantize", "ollama", "sbatch")
_PLAIN_CPU = f"device={FALLBACK}", "device.precision=fp32", "device.fast_paths=false", "until=train"
# The losses of so few steps barely show a wrong gradient, so its norm is compared too. Rounding moves that more.
_TIMES_FOR_THE_NORM = 10


@dataclass(frozen=True)
class Case:
    """A short training run whose loss on the device must match the CPU's, within the relative tolerance `limit`."""

    name: str
    limit: float
    # Overrides for the device's run. FOLDER stands for the folder of the inputs.
    settings: tuple[str, ...]
    # Further overrides for the device's run, such as its precision.
    on_the_device: tuple[str, ...]
    # Overrides for the reference run.
    on_the_cpu: tuple[str, ...]


def cases_for(kind: str, found: DeviceInfo) -> list[Case]:
    """Return the short test trainings that this kind of device supports."""
    device, usual = DEVICES[kind], fastest_precision(found, DeviceSettings())

    def case(name: str, *settings: str, precision: str = usual, only_here: tuple[str, ...] = ()) -> Case:
        # The default loss scale would overflow, and skip, all of these few steps.
        scale = ["train.loss_scale=128"] if precision == "fp16" else []
        return Case(name, _LIMITS[precision], settings, (f"device.precision={precision}", *scale, *only_here), settings)

    # A CPU without bf16 instructions emulates them, and a card does not.
    precisions = [name for name in device.precisions if name != "bf16" or found.has_bf16 or not found.count]
    cases = [case(f"LoRA in {name}", precision=name) for name in precisions]
    long_row = "data.path='FOLDER/long.jsonl'", "train.batch_size=1"
    cases.append(case(f"{_LONG_ROW:,} tokens, exports", *long_row, only_here=_EXPORTS))
    # Devices' quantizers round differently, by about as much as bf16 does.
    four_bits = replace(case("QLoRA", "method=qlora"), limit=_LIMITS["bf16"])
    if device.four_bit_format != DEVICES[FALLBACK].four_bit_format:
        four_bits = replace(four_bits, limit=_LIMIT_ACROSS_FORMATS, on_the_cpu=())
    cases += [
        four_bits,
        case("full, checkpointed", "method=full", only_here=("device.gradient_checkpointing=true",)),
        case("DPO", "objective=dpo", "data.path='FOLDER/pairs.jsonl'", "train.lr=1e-4"),
        # Only in fp32 does a seed draw the same samples as on the CPU.
        case("GRPO, generating", *_GRPO, "objective.max_new_tokens=4", "train.max_steps=2", precision="fp32"),
        case("sliding window", "model.name='FOLDER/mistral'"),
    ]
    # MLX trains a list of dense families only.
    if not FRAMEWORKS[device.framework].model_check:
        cases.append(case("mixture of experts", "model.name='FOLDER/qwen3_moe'"))
        cases.append(case("hybrid", "model.name='FOLDER/qwen3_5_text'"))
    if "paged_adamw_8bit" in device.optimizers:
        cases.append(case("8-bit optimizer", "method=full", only_here=("train.optimizer=paged_adamw_8bit",)))
    if device.needs_static_shapes:
        cases.append(case("compiled", only_here=("device.compile=true",)))
    return cases


def write_inputs(folder: Path) -> list[str]:
    """Write tiny random models and synthetic data, and return the overrides that all the device tests share."""
    write_toy_model(folder / "llama")
    with quiet_libraries(verbose=False), without_hub_kernels():
        import torch

        torch.manual_seed(0)
        for family, sizes in _FAMILIES.items():
            write_toy_family(folder / family, family, sizes)
    # The rows share a beginning, and are equally long, so that static shapes compile once for them.
    asked = {f"Count on from {first}.": " ".join(map(str, range(first + 1, first + 7))) for first in range(10, 22)}
    rows = {
        "rows": [{"question": question, "answer": answer} for question, answer in asked.items()],
        "pairs": [{"prompt": each, "chosen": answer, "rejected": answer[::-1]} for each, answer in asked.items()],
        "long": [{"text": " ".join(map(str, range(_LONG_ROW)))[:_LONG_ROW]}],
    }
    for name, own in rows.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own), encoding="utf-8")
    (folder / "rewards.py").write_text(_REWARD, encoding="utf-8")
    settings = "data.eval_rows=0 train.max_steps=3 train.batch_size=4 train.lr=1e-3 until=train log_level=error"
    return ["model.name='FOLDER/llama'", "data.path='FOLDER/rows.jsonl'", *settings.split()]


@dataclass(frozen=True)
class CaseResult:
    kind: str
    case: str
    passed: bool
    seconds: float
    notes: str
    # The device's product name, if the run got that far.
    hardware: str = ""


def installed_packages() -> dict[str, str | None]:
    return {**package_versions(), **{name: version_of(name) for name in _PACKAGES}}


def _describe(kind: str, found: DeviceInfo) -> str:
    """Say how many devices of this kind were found, or why the kind cannot be used."""
    if found.obstacle:
        return found.obstacle
    return count(found.count, ACCELERATORS[kind].noun) if found.count else f"usable, on {platform.machine()}"


def check_devices(found: dict[str, DeviceInfo]) -> Iterator[CaseResult]:
    """Test each accelerator (or the CPU if there is none) with short trainings, yielding results as they finish."""
    present = {kind: each for kind, each in found.items() if not each.obstacle}
    cards = {kind: each for kind, each in present.items() if each.count}
    cases = {kind: cases_for(kind, each) for kind, each in (cards or present).items()}
    for kind in cards:
        # Also for the CPU's process, in which transformers may load the card's runtime.
        DEVICES[kind].set_environment(None)
    with tempfile.TemporaryDirectory() as scratch, _new_process() as host:
        folder = Path(scratch)
        inputs = host.submit(write_inputs, folder).result()
        # The CPU trains the reference runs while the device trains its own.
        distinct = dict.fromkeys(case.on_the_cpu for own in cases.values() for case in own)
        references = {each: host.submit(_train, [*inputs, *each, *_PLAIN_CPU], folder) for each in distinct}
        for kind, own in cases.items():
            yield from _check_device(kind, own, [*inputs, f"device={kind}"], folder, references)


def _new_process() -> ProcessPoolExecutor:
    # A device reads its environment when torch is first imported, and its crash should not end the report.
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _check_device(
    kind: str,
    cases: list[Case],
    common: list[str],
    folder: Path,
    references: dict[tuple[str, ...], "Future[RunMetrics]"],
) -> Iterator[CaseResult]:
    """Run short test trainings on a device in a child process, restarting the process after a crash."""
    with ExitStack() as processes:
        process = processes.enter_context(_new_process())
        for case in cases:
            started = time.monotonic()
            try:
                run = process.submit(_train, [*common, *case.settings, *case.on_the_device], folder).result()
                passed, notes = _judge(run, references[case.on_the_cpu].result(), case.limit)
                hardware = run.record["training"]["hardware"]
            except BrokenExecutor:
                passed, notes, hardware = False, "the process crashed", ""
                process = processes.enter_context(_new_process())
            except Exception as error:  # Whatever a device does wrong is a finding.
                passed, notes, hardware = False, first_line(error).replace(f"{folder}/", ""), ""
            yield CaseResult(kind, case.name, passed, time.monotonic() - started, notes, hardware)


def _train(overrides: list[str], folder: Path) -> RunMetrics:
    # Each run gets its own cache, or a run with fast paths would reuse the plain run's result.
    own = tempfile.mkdtemp(dir=folder)
    places = f"cache='{own}/cache'", f"data_cache='{folder}/data'", f"output='{own}/run'"
    # A case's own settings replace the common ones.
    latest = {each.partition("=")[0]: each.replace("FOLDER", str(folder)) for each in overrides}
    return RunMetrics(Path(run_once([*latest.values(), *places])["path"]))


def _judge(run: RunMetrics, reference: RunMetrics, limit: float) -> tuple[bool, str]:
    """Compare a device's test run with the CPU's reference run. Return whether it passed, and notes to print."""
    facts, loss, norm = run.record["training"], _gap(run, reference, "loss"), _gap(run, reference, "grad_norm")
    faults = [] if loss <= limit and norm <= _TIMES_FOR_THE_NORM * limit else ["it learns otherwise than the CPU"]
    faults += [f"no {path}: {reason}" for path, reason in facts["refused_fast_paths"].items()]
    checks = {name: export["check"] for name, export in run.record.get("exports", {}).items()}
    faults += [f"{name}: {check['reason']}" for name, check in checks.items() if check["status"] != PASSED]
    if not facts["device_checked_up_to"] and (facts["device"], facts["arithmetic"]) != (FALLBACK, "fp32"):
        faults.append("the device check did not run")
    notes = [*faults, f"loss off by {loss:.2%} (limit {limit:.1%}), gradient norm by {norm:.2%}"]
    notes += ["flash attention"] if facts.get("flash_attention") else []
    notes += dict.fromkeys((facts.get("refused_kernels") or {}).values())
    return not faults, "; ".join(notes)


def _gap(run: RunMetrics, reference: RunMetrics, figure: str) -> float:
    """Return a metric's largest per-step relative difference between two runs, or NaN after a gradient overflow."""
    found, wanted = (np.array([line[figure] for line in each.metrics], float) for each in (run, reference))
    # GRPO's loss is near zero.
    return float((abs(found - wanted) / np.maximum(abs(wanted), 1 if figure == "loss" else 1e-6)).max())


def main(arguments: list[str]) -> int:
    subcommand_parser("doctor", __doc__).parse_args(arguments)
    started, packages = time.monotonic(), installed_packages()
    devices = {kind: each.find() for kind, each in DEVICES.items()}
    # Fenced, so that these lines keep their layout where the table is pasted as Markdown.
    print("```")
    _print_found("system", {platform.platform(): ""})
    _print_found("packages", packages)
    if is_untested_torch(torch := packages["torch"]):
        print(f"{'':<9} torch {torch} is newer than any that ftpipe was tested with, which is {NEWEST_TESTED_TORCH}")
    _print_found("programs", {name: "" if shutil.which(name) else None for name in _PROGRAMS})
    for kind, found in devices.items():
        print(f"{kind:<9} {_describe(kind, found)}")
    print(f"```\n\n{_row('Device', 'Case', 'Result', 'Seconds', 'Against the plain model on the CPU in fp32')}")
    print(_row("-" * 6, "-" * 21, "-" * 6, "-" * 7, "-" * 42), flush=True)
    results = []
    for each in check_devices(devices):
        results.append(each)
        result = "ok" if each.passed else "FAILED"
        print(_row(each.kind, each.case, result, f"{each.seconds:.0f}", each.notes), flush=True)
    failures = sum(not each.passed for each in results)
    hardware = {each.kind: f"{each.kind} ({each.hardware})" for each in results if each.hardware}
    verdict = f"{failures} of {count(len(results), 'case')} FAILED" if failures else f"All {len(results)} cases passed"
    where, taken = " and ".join(hardware.values()) or "this machine", duration(time.monotonic() - started)
    print(f"\n{verdict} on {where}, in {taken}.")
    return int(failures > 0)


def _print_found(title: str, found: dict[str, str | None]) -> None:
    """Print the installed names with their versions, then the missing names (version None) on a second line."""
    present = [f"{name} {version}".strip() for name, version in found.items() if version is not None]
    print(f"{title:<9} {', '.join(present) or 'none'}")
    if missing := [name for name, version in found.items() if version is None]:
        print(f"{'':<9} not found: {', '.join(missing)}")


def _row(kind: str, case: str, result: str, seconds: str, notes: str) -> str:
    """Return a row of a Markdown table, which also lines up in a terminal."""
    return f"| {kind:<6} | {case:<21} | {result:<6} | {seconds:>7} | {notes.replace('|', '/')} |"
