"""The two tiers of tests: `make test` runs the quick one, and `make test-slow` those marked `slow`.

A test is marked by itself if it asks for one of the fixtures here, which stand for what a fresh clone does not have.
Mark any other test `slow` if it takes more than about three seconds. If its cases do so together, mark it
`slow_variants`: its first case stays quick, so that `make test` still covers the behaviour.
"""

import os
import shutil

import pytest

from tests.support import ROOT

_OUTSIDE = {"llama_cpp", "ollama", "chromium", "slurm_programs", "lowest_libraries", "transformers_4", "shared_data"}


# Before pytest chooses by `-m`.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if _OUTSIDE & set(item.fixturenames) or _is_slow_variant(item):
            item.add_marker("slow")
    if hasattr(config, "workerinput"):
        items.sort(key=_starting_order)


def _is_slow_variant(item):
    return item.get_closest_marker("slow_variants") is not None and any(item.callspec.indices.values())


def _starting_order(item):
    """The longest tests, then the groups, and last the single tests, so that the workers end together."""
    return item.get_closest_marker("longest") is None, item.get_closest_marker("xdist_group") is None


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("FTPIPE_NO_SKIPS") == "1" and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nFTPIPE_NO_SKIPS=1 and some tests were skipped, so the run fails.", red=True)
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def _require_programs(*names, path=None):
    if missing := [name for name in names if not shutil.which(name, path=path)]:
        pytest.skip(f"not on PATH: {', '.join(missing)}; run .ci/install-programs")


def _require_installed(name, script):
    folder = ROOT / ".programs" / name
    if not (folder / ".installed").is_file():
        pytest.skip(f"there is no .programs/{name}; run {script}")
    return folder


@pytest.fixture(scope="session")
def llama_cpp():
    _require_programs("llama-server", "llama-quantize")


@pytest.fixture(scope="session")
def ollama():
    _require_programs("ollama")


@pytest.fixture(scope="session")
def chromium():
    _require_programs("chromium")


@pytest.fixture(scope="session")
def slurm_programs():
    _require_programs("munged", "slurmctld", "slurmd", "sbatch", path=f"{os.environ['PATH']}:/usr/sbin")


@pytest.fixture(scope="session")
def lowest_libraries():
    """The environment with the lowest Python and libraries that pyproject.toml allows."""
    return _require_installed("lowest", ".ci/install-programs")


@pytest.fixture(scope="session")
def transformers_4():
    """The folder that holds transformers 4, for PYTHONPATH."""
    return _require_installed("transformers-4", ".ci/install-transformers-4")


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the real data sets are not in {folder}")
    return folder
