import pytest

from tests.objectives.watching import watch
from tests.support import objective_settings


@pytest.fixture
def seen(monkeypatch):
    return watch(monkeypatch)


@pytest.fixture
def train(pipeline):
    """Runs one of the objectives by its name in `objective_settings`. Later settings replace earlier ones."""
    usual = objective_settings(pipeline.folder)

    def overrides(name, *more):
        merged = {line.partition("=")[0]: line for line in ("train.lr=1e-2", *usual[name], *more)}
        return pipeline.overrides(*(line for line in merged.values() if not line.endswith("=")))

    def run(name, *more):
        return pipeline.run(*overrides(name, *more))

    run.overrides, run.pipeline = overrides, pipeline
    return run
