import gc
import os

import pytest

from tests.mock_hub import MockHub
from tests.support import ROOT, Pipeline, Recorder, tiny_model


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("FTPIPE_NO_SKIPS") == "1" and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nFTPIPE_NO_SKIPS=1 and some tests were skipped, so the run fails.", red=True)
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def _set_the_libraries_aside():
    """Each run ends with a garbage collection, which would spend a second on what earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """An empty current folder. The environment, which device settings write to, is restored afterwards."""
    environment = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    os.environ.pop("FTPIPE_CACHE", None)
    yield tmp_path
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def pipeline(workspace, model_folder):
    return Pipeline(workspace, model_folder)


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the real data sets are not in {folder}")
    return folder


@pytest.fixture
def recorder():
    return Recorder()


@pytest.fixture
def hub(tmp_path):
    server = MockHub(tmp_path / "hub-home")
    yield server
    server.stop()
