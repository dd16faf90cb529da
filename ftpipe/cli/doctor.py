"""List the devices, packages and programs here, and train a tiny model on each device against the CPU's result."""

import json
import multiprocessing
import platform
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from ftpipe.cli.arguments import subcommand_parser
from ftpipe.commands.run import run_once
from ftpipe.hardware.selection import CARD_NAMES, find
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
_CHECKS_OF = {
    "cpu": ["fp32", "bf16", "fp16", "4-bit"],
    "cuda": ["fp32", "bf16", "fp16", "4-bit"],
    "hpu": ["fp32", "bf16", "4-bit", "compiled"],
    "mlx": ["fp32", "bf16", "fp16", "4-bit"],
}


def main(arguments: list[str]) -> int:
    subcommand_parser("doctor", __doc__).parse_args(arguments)
    versions = {**package_versions(), **{name: version_of(name) for name in _PACKAGES}}
    _list("system", {platform.platform(): ""})
    _list("packages", versions)
    _list("programs", {name: shutil.which(name) and "" for name in _PROGRAMS})
    with tempfile.TemporaryDirectory() as scratch:
        common = _write_inputs(Path(scratch))
        expected: list[float] = []
        failures = 0
        for kind, checks in _CHECKS_OF.items():
            found = find(kind)
            print(f"\n{kind:<9} {found.obstacle or _present(kind, found.count)}", flush=True)
            if found.obstacle:
                continue
            # A device reads its environment when torch is first imported, and its crash should not end the report.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                if not expected:
                    plain = [*common, "device=cpu", "device.precision=fp32", "device.fast_paths=false"]
                    expected, _ = process.submit(_train, plain, scratch).result()
                for name in checks:
                    if name != "bf16" or kind != "cuda" or found.has_bf16:
                        failures += not _check(process, name, [*common, f"device={kind}"], scratch, expected)
    trained = f"the loss falls from {expected[0]:.3f} to {expected[-1]:.3f} in {len(expected)} steps"
    print(f"\n{count(failures, 'check')} failed." if failures else f"\nAll checks passed: {trained} everywhere.")
    return int(failures > 0)


def _check(process: ProcessPoolExecutor, name: str, overrides: list[str], scratch: str, expected: list[float]) -> bool:
    own, limit = _CHECKS[name]
    try:
        losses, details = process.submit(_train, [*overrides, *own], scratch).result()
    except Exception as error:  # Whatever a device does wrong is a finding.
        print(f"  {name:<9} FAILED  {first_line(error)}", flush=True)
        return False
    gap = max(abs(loss - plain) for loss, plain in zip(losses, expected, strict=True))
    verdict = "ok" if gap <= limit else "FAILED"
    print(f"  {name:<9} {verdict:<7} off by {gap:.1e} (limit {limit:g}); {details}", flush=True)
    return gap <= limit


def _train(overrides: list[str], scratch: str) -> tuple[list[float], str]:
    # Each in a cache of its own, or the fast paths would be served the plain path's result.
    folder = tempfile.mkdtemp(dir=scratch)
    record = run_once([*overrides, f"cache='{folder}/cache'", f"data_cache='{scratch}/data'", f"output='{folder}/run'"])
    lines = map(json.loads, Path(record["path"], METRICS).read_text().splitlines())
    facts = record["training"]
    return [line["loss"] for line in lines], f"{facts['hardware']}; {', '.join(facts['fast_paths']) or 'plain path'}"


def _write_inputs(folder: Path) -> list[str]:
    write_toy_model(folder / "model")
    rows = [{"text": f"Counting on from {row}: {' '.join(map(str, range(row, row + 8)))}."} for row in range(10, 34)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = "data.eval_rows=0 train.max_steps=6 train.batch_size=4 train.lr=3e-3 until=train log_level=error"
    return [f"model.name='{folder / 'model'}'", f"data.path='{folder / 'rows.jsonl'}'", *settings.split()]


def _present(kind: str, cards: int) -> str:
    return count(cards, CARD_NAMES[kind]) if cards else platform.machine()


def _list(title: str, found: dict[str, str | None]) -> None:
    present = [f"{name} {version}".strip() for name, version in found.items() if version is not None]
    print(f"{title:<9} {', '.join(present) or 'none'}")
    if missing := [name for name, version in found.items() if version is None]:
        print(f"{'':<9} not found: {', '.join(missing)}")
