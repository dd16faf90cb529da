"""The Triton kernels without a GPU: they compile for each, and give plain torch's answers in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

GPUS = ["sm_75", "sm_90", "sm_100", "sm_120", "gfx942"]


@pytest.fixture
def in_triton(tmp_path):
    """Return what in_triton.py prints. No other process sees Triton, which would change what the libraries do."""
    folder = ROOT / ".venv" / "triton"
    if not (folder / ".installed").is_file():
        pytest.skip("there is no .venv/triton; `make test` installs it on Linux")

    def run(*gpus, **variables):
        variables |= {"PYTHONPATH": os.pathsep.join([str(ROOT), str(folder)]), "TRITON_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, Path(__file__).with_name("in_triton.py"), *gpus]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def test_every_kernel_compiles_for_every_gpu(in_triton):
    sizes = in_triton(*GPUS)
    for gpu in GPUS:
        assert sizes[gpu].keys() == {"_gate", "_gate_backward", "_rotate", "_cross_entropy"}
        assert all(sizes[gpu].values())


def test_every_kernel_passes_its_trial_in_the_interpreter(in_triton):
    assert in_triton(TRITON_INTERPRET="1") == [{}, {}]
