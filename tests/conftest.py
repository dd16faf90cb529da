import gc
import json
import os
import shutil

import pytest

from ftpipe.models.library_setup import fewer_collections
from tests.fork_server import skip_disk_syncs
from tests.mock_hub import MockHub
from tests.support import Pipeline, Recorder, Run, inside, tiny_model

pytest_plugins = ["tests.tiers"]

skip_disk_syncs()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports all the libraries."""
    with fewer_collections():
        return (yield)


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
def _first_project(tmp_path_factory, model_folder):
    """A folder in which `pipeline.run("output=run")` has ended. Tests get copies of its parts."""
    folder = tmp_path_factory.mktemp("first-project")
    with inside(folder):
        os.environ.pop("FTPIPE_CACHE", None)
        Pipeline(folder, model_folder).run("output=run")
    return folder


@pytest.fixture
def warm_cache(_first_project, workspace):
    """The cache of a project that has trained before: the usual rows' tokens, the self-check, the base's results.

    It spares a run a third of its time. It is not for a test that looks at those steps, or plants a fault in them.
    """
    shutil.copytree(_first_project / ".ftpipe", workspace / ".ftpipe", ignore=shutil.ignore_patterns("train", "export"))


@pytest.fixture
def finished_run(_first_project, pipeline):
    """What `pipeline.run("output=run")` leaves, for a test that only reads a run or works on from one."""
    shutil.copytree(_first_project, pipeline.folder, dirs_exist_ok=True)
    record = json.loads((pipeline.folder / "run/run.json").read_text())
    return Run.of({**record, "path": str(pipeline.folder / "run")})


@pytest.fixture
def recorder():
    return Recorder()


@pytest.fixture
def hub(tmp_path):
    server = MockHub(tmp_path / "hub-home")
    yield server
    server.stop()
