"""Finding what is installed, and training tiny models on each device against the CPU: `make gpu-check` in short."""

import json
import multiprocessing
import platform
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ftpipe.commands.doctor_cases import Case, cases_for, write_inputs
from ftpipe.commands.run import run_once
from ftpipe.exporters.checks import PASSED
from ftpipe.hardware.devices import ACCELERATORS, DEVICES, FALLBACK, DeviceInfo
from ftpipe.pipeline.errors import first_line
from ftpipe.pipeline.reporting import count
from ftpipe.pipeline.versions import package_versions, version_of
from ftpipe.runs.run import METRICS

_PACKAGES = ("datasets", "hydra-core", "deepspeed", "triton", "habana-torch-plugin", "gguf")
_PROGRAMS = ("nvidia-smi", "hl-smi", "c++", "llama-server", "llama-quantize", "ollama", "sbatch")
_PLAIN_CPU = f"device={FALLBACK}", "device.precision=fp32", "device.fast_paths=false", "until=train"
# The losses of so few steps barely show a wrong gradient, so its norm is compared too. Rounding moves that more.
_TIMES_FOR_THE_NORM = 10


@dataclass(frozen=True)
class Result:
    kind: str
    case: str
    passed: bool
    seconds: float
    notes: str
    # The device's own name for itself, if the run got that far.
    hardware: str = ""


@dataclass(frozen=True)
class _Training:
    record: dict[str, Any]
    # One line for each step.
    metrics: list[dict[str, Any]]


def installed_packages() -> dict[str, str | None]:
    return {**package_versions(), **{name: version_of(name) for name in _PACKAGES}}


def installed_programs() -> dict[str, str | None]:
    """Map each optional program to an empty version, or to None if it is not on the PATH."""
    return {name: shutil.which(name) and "" for name in _PROGRAMS}


def find_devices() -> dict[str, DeviceInfo]:
    return {kind: each.find() for kind, each in DEVICES.items()}


def describe(kind: str, found: DeviceInfo) -> str:
    """Say what was found, or why the device cannot be used."""
    if found.obstacle:
        return found.obstacle
    return count(found.count, ACCELERATORS[kind].noun) if found.count else f"usable, on {platform.machine()}"


def check_devices(found: dict[str, DeviceInfo]) -> Iterator[Result]:
    """Yield each case's result as it finishes. Where there are cards, only they are checked."""
    present = {kind: each for kind, each in found.items() if not each.obstacle}
    cards = {kind: each for kind, each in present.items() if each.count}
    cases = {kind: cases_for(kind, each) for kind, each in (cards or present).items()}
    for kind in cards:
        # Also for the CPU's process, in which transformers may load the card's runtime.
        DEVICES[kind].set_environment(None)
    with tempfile.TemporaryDirectory() as scratch, _process() as host:
        folder = Path(scratch)
        inputs = host.submit(write_inputs, folder).result()
        # The CPU works out its answers while the device runs.
        distinct = dict.fromkeys(case.on_the_cpu for own in cases.values() for case in own)
        answers = {each: host.submit(_train, [*inputs, *each, *_PLAIN_CPU], folder) for each in distinct}
        for kind, own in cases.items():
            yield from _check_device(kind, own, [*inputs, f"device={kind}"], folder, answers)


def _process() -> ProcessPoolExecutor:
    # A device reads its environment when torch is first imported, and its crash should not end the report.
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _check_device(
    kind: str, cases: list[Case], common: list[str], folder: Path, answers: dict[tuple[str, ...], "Future[_Training]"]
) -> Iterator[Result]:
    with ExitStack() as processes:
        process = processes.enter_context(_process())
        for case in cases:
            started = time.monotonic()
            try:
                run = process.submit(_train, [*common, *case.settings, *case.on_the_device], folder).result()
                passed, notes = _judge(run, answers[case.on_the_cpu].result(), case.limit)
                hardware = run.record["training"]["hardware"]
            except BrokenExecutor:
                passed, notes, hardware = False, "the process crashed", ""
                process = processes.enter_context(_process())
            except Exception as error:  # Whatever a device does wrong is a finding.
                passed, notes, hardware = False, first_line(error).replace(f"{folder}/", ""), ""
            yield Result(kind, case.name, passed, time.monotonic() - started, notes, hardware)


def _train(overrides: list[str], folder: Path) -> _Training:
    # Each in a cache of its own, or the fast paths would be served the plain path's result.
    own = tempfile.mkdtemp(dir=folder)
    places = f"cache='{own}/cache'", f"data_cache='{folder}/data'", f"output='{own}/run'"
    # A case's own settings replace the common ones.
    latest = {each.partition("=")[0]: each.replace("FOLDER", str(folder)) for each in overrides}
    record = run_once([*latest.values(), *places])
    lines = Path(record["path"], METRICS).read_text(encoding="utf-8").splitlines()
    return _Training(record, [json.loads(line) for line in lines])


def _judge(run: _Training, answer: _Training, limit: float) -> tuple[bool, str]:
    """Return whether the device's run passed, and what to tell of it."""
    facts, loss, norm = run.record["training"], _gap(run, answer, "loss"), _gap(run, answer, "grad_norm")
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


def _gap(run: _Training, answer: _Training, figure: str) -> float:
    """Return a figure's largest relative difference in any step. A step that overflowed has no norm, and gives NaN."""
    found, wanted = (np.array([line[figure] for line in each.metrics], float) for each in (run, answer))
    # GRPO's loss is near zero.
    return float((abs(found - wanted) / np.maximum(abs(wanted), 1 if figure == "loss" else 1e-6)).max())
