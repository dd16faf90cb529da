"""`make gpu-check`: every case in cases/ on this machine's card, then the benchmark, as a table to paste.

Nothing is downloaded. With --simulate, the cases run on a simulated card instead, which checks this command itself.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

from ftpipe.hardware.selection import choose_device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.pipeline.package_versions import version_of
from ftpipe.pipeline.progress import duration
from tests.cards.simulated.catalog import CARDS, environment
from tests.support import ROOT

# Those that decide what runs on a card.
_LIBRARIES = ("torch", "transformers", "peft", "accelerate", "bitsandbytes", "deepspeed", "trl")
_MOST_WORKERS, _CORES_FOR_A_WORKER = 6, 2
_DESCRIBE = """
import json, sys, torch
kind = sys.argv[1]
build = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}" if kind == "cuda" else "HPU"
print(json.dumps([getattr(torch, kind).get_device_name(), build]))
"""


def unpinned(excused=()):
    """Return a line for each library whose version is not the one in constraints.txt."""
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = {name.lower(): version for name, _, version in (line.partition("==") for line in lines)}
    found = {name: (version_of(name) or "missing").partition("+")[0] for name in _LIBRARIES if name not in excused}
    return [
        f"{name} is {version}, and the pin is {pins[name]}" for name, version in found.items() if version != pins[name]
    ]


def table(report):
    """Return pytest's JUnit report as Markdown, with a row for each test function."""
    groups = defaultdict(list)
    for case in ElementTree.parse(report).iter("testcase"):
        groups[case.get("name").partition("[")[0].removeprefix("test_").replace("_", " ")].append(case)
    lines = ["| Case | Passed | Seconds | Notes |", "|---|---|---|---|"]
    for name, cases in sorted(groups.items()):
        bad = [case for case in cases if any(part.tag in ("failure", "error", "skipped") for part in case)]
        notes = [f"**FAILED** {case.get('name').partition('[')[2].rstrip(']')}".strip() for case in bad]
        notes += [each.get("value") for case in cases for each in case.iter("property")]
        seconds = sum(float(case.get("time")) for case in cases)
        lines.append(f"| {name} | {len(cases) - len(bad)} of {len(cases)} | {seconds:.0f} | {'; '.join(notes)} |")
    return "\n".join(lines)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--simulate", choices=CARDS, help="a simulated card, in place of this machine's")
    parser.add_argument("--own-torch", action="store_true", help="accept a vendor's torch and DeepSpeed")
    parser.add_argument("-k", metavar="PATTERN", help="only the cases that match, and no benchmark")
    options = parser.parse_args(arguments)
    if differences := unpinned(("torch", "deepspeed") if options.own_torch else ()):
        sys.exit(
            f"These are not the libraries that ftpipe is tested with: {'; '.join(differences)}. Run make install. "
            "In a vendor's image, see docs/hardware.md."
        )
    with tempfile.TemporaryDirectory() as scratch:
        if options.simulate:
            kind, variables = CARDS[options.simulate].kind, environment(options.simulate, Path(scratch, "faults"))
        else:
            device = choose_device(DeviceSettings(), must_exist=True)
            if not device.count:
                sys.exit(f"This needs a GPU or an HPU, but {device.reason}. --simulate h100 runs without one.")
            kind, variables = device.kind, {**os.environ, "HF_HUB_OFFLINE": "1"}
        return _check(kind, {"OMP_NUM_THREADS": "1", **variables}, options, Path(scratch))


def _check(kind, variables, options, scratch):
    def python(*arguments, **more):
        return subprocess.run([sys.executable, *arguments], cwd=ROOT, env={**variables, **more.pop("env", {})}, **more)

    started, report = time.monotonic(), scratch / "report.xml"
    # Several processes can share a real CUDA card. An HPU belongs to one at a time.
    shares = kind == "cuda" and not options.simulate
    workers = min(_MOST_WORKERS, (os.cpu_count() or 1) // _CORES_FOR_A_WORKER) if shares else 0
    chosen = ["-m", "not real_rows", *(["-k", options.k] if options.k else [])]
    junit = f"--junitxml={report}", "-o", "junit_family=xunit1"
    command = "-m", "pytest", "tests/cards/cases", "-q", "--tb=short", f"-n={workers}", *chosen, *junit
    status = python(*command, env={"CARD_REFERENCES": str(scratch / "references")}, stdout=sys.stderr).returncode
    benchmark = "The benchmark runs only on a CUDA card, with all the cases."
    if kind == "cuda" and not options.k:
        tiny = ["--tiny"] if options.simulate else []
        measured = python("-m", "benchmarks.gpu", "--rounds", "1", *tiny, stdout=subprocess.PIPE, text=True)
        benchmark, status = measured.stdout.strip() or "**The benchmark FAILED.**", status or measured.returncode
    eager = {"PT_HPU_LAZY_MODE": "0", "PT_HPU_AUTOLOAD": "1"}
    name, build = json.loads(python("-c", _DESCRIBE, kind, env=eager, capture_output=True).stdout.splitlines()[-1])
    versions = ", ".join(f"{each} {version_of(each)}" for each in _LIBRARIES)
    commit = subprocess.getoutput("git describe --always --dirty") if (ROOT / ".git").exists() else ""
    print(f"\n{name}, {build}, {platform.system()}, Python {platform.python_version()}")
    print(f"ftpipe {metadata.version('ftpipe')} {commit}".strip() + f", {versions}\n")
    print(table(report) if report.exists() else "No case ran.")
    print(f"\n{benchmark}\n\n{'FAILED' if status else 'All passed'} in {duration(time.monotonic() - started)}.")
    return int(bool(status))


if __name__ == "__main__":
    sys.exit(main())
