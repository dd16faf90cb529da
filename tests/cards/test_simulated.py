"""The cases in cases/, run on each simulated card. A card changes torch for good, so each has a process of its own."""

import os
import subprocess
import sys

import pytest

from tests.cards.simulated.catalog import environment
from tests.support import ROOT, smollm2

pytestmark = [pytest.mark.slow, pytest.mark.longest]


@pytest.fixture(scope="session")
def references(tmp_path_factory):
    """One folder for all of pytest's workers."""
    own = tmp_path_factory.getbasetemp()
    return (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "card-references"


@pytest.mark.parametrize("name", ["h100", "t4", "gaudi"])
def test_the_cases_pass(name, tmp_path, references, shared_data):
    model = str(smollm2())
    variables = {**environment(name, tmp_path / "faults"), "CARD_REFERENCES": str(references), "SMOLLM2": model}
    options = "-m", "not thorough", "-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'cases'}"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "tests/cards/cases", *options],
        cwd=ROOT,
        env=variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "skipped" not in done.stdout.splitlines()[-1], done.stdout[-20_000:] + done.stderr
