import gc
import os

import pytest

from tests.mock_hub import MockHub
from tests.support import Pipeline, Recorder, tiny_model

pytest_plugins = ["tests.tiers"]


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


@pytest.fixture
def recorder():
    return Recorder()


@pytest.fixture
def hub(tmp_path):
    server = MockHub(tmp_path / "hub-home")
    yield server
    server.stop()
