"""Finding what is installed, and checking each device's training against the CPU's."""

import json
import multiprocessing
import platform
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ftpipe.commands.run import run_once
from ftpipe.hardware.base import DeviceInfo
from ftpipe.hardware.table import ACCELERATORS, DEVICES, FALLBACK
from ftpipe.models.toy import write_toy_model
from ftpipe.pipeline.errors import first_line
from ftpipe.pipeline.reporting import count
from ftpipe.pipeline.versions import package_versions, version_of
from ftpipe.runs.folder import METRICS

_PACKAGES = ("datasets", "hydra-core", "deepspeed", "habana-torch-plugin", "gguf")
_PROGRAMS = ("nvidia-smi", "hl-smi", "c++", "llama-server", "llama-quantize", "ollama", "sbatch")
# What each check sets, and how far any step's loss may lie from the plain fp32 model's on the CPU.
_CHECKS = {
    "fp32": (["device.precision=fp32"], 1e-3),
    "bf16": (["device.precision=bf16"], 0.05),
    # The default scale would spend these few steps on finding its level.
    "fp16": (["device.precision=fp16", "train.loss_scale=128"], 0.02),
    "4-bit": (["method=qlora"], 0.25),
    "compiled": (["device.precision=bf16", "device.compile=true"], 0.05),
}


@dataclass(frozen=True)
class Presence:
    kind: str
    # What was found, or why the device cannot be used.
    details: str


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    details: str
    # The losses of the plain fp32 model on the CPU.
    expected: list[float]


def installed_packages() -> dict[str, str | None]:
    return {**package_versions(), **{name: version_of(name) for name in _PACKAGES}}


def installed_programs() -> dict[str, str | None]:
    """Map each optional program to an empty version, or to None if it is not on the PATH."""
    return {name: shutil.which(name) and "" for name in _PROGRAMS}


def check_devices() -> Iterator[Presence | Check]:
    """Yield each kind of device and then, if it is here, its checks as they finish."""
    with tempfile.TemporaryDirectory() as scratch:
        common = _write_inputs(Path(scratch))
        expected: list[float] = []
        for kind, each in DEVICES.items():
            found = each.find()
            yield Presence(kind, found.obstacle or _present(kind, found.count))
            if found.obstacle:
                continue
            # A device reads its environment when torch is first imported, and its crash should not end the report.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                if not expected:
                    plain = [*common, f"device={FALLBACK}", "device.precision=fp32", "device.fast_paths=false"]
                    expected, _ = process.submit(_train, plain, scratch).result()
                for name in _checks_for(kind, found):
                    yield _check(process, name, [*common, f"device={kind}"], scratch, expected)


def _checks_for(kind: str, found: DeviceInfo) -> list[str]:
    # A CPU without bf16 instructions emulates them, and an accelerator does not.
    precisions = [name for name in DEVICES[kind].precisions if name != "bf16" or found.has_bf16 or not found.count]
    return [*precisions, "4-bit", *(["compiled"] if DEVICES[kind].needs_static_shapes else [])]


def _check(process: ProcessPoolExecutor, name: str, overrides: list[str], scratch: str, expected: list[float]) -> Check:
    own, limit = _CHECKS[name]
    try:
        losses, details = process.submit(_train, [*overrides, *own], scratch).result()
    except Exception as error:  # Whatever a device does wrong is a finding.
        return Check(name, False, first_line(error), expected)
    gap = max(abs(loss - plain) for loss, plain in zip(losses, expected, strict=True))
    return Check(name, gap <= limit, f"off by {gap:.1e} (limit {limit:g}); {details}", expected)


def _train(overrides: list[str], scratch: str) -> tuple[list[float], str]:
    # Each in a cache of its own, or the fast paths would be served the plain path's result.
    folder = tempfile.mkdtemp(dir=scratch)
    record = run_once([*overrides, f"cache='{folder}/cache'", f"data_cache='{scratch}/data'", f"output='{folder}/run'"])
    lines = map(json.loads, Path(record["path"], METRICS).read_text().splitlines())
    training = record["training"]
    return [
        line["loss"] for line in lines
    ], f"{training['hardware']}; {', '.join(training['fast_paths']) or 'plain path'}"


def _write_inputs(folder: Path) -> list[str]:
    write_toy_model(folder / "model")
    rows = [{"text": f"Counting on from {row}: {' '.join(map(str, range(row, row + 8)))}."} for row in range(10, 34)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = "data.eval_rows=0 train.max_steps=6 train.batch_size=4 train.lr=3e-3 until=train log_level=error"
    return [f"model.name='{folder / 'model'}'", f"data.path='{folder / 'rows.jsonl'}'", *settings.split()]


def _present(kind: str, number: int) -> str:
    return count(number, ACCELERATORS[kind].noun) if number else platform.machine()
