from functools import cache

import pytest

from tests.support import Pipeline, write_rows
from tests.vision import vision_model, write_conversations, write_pictures


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return cache(lambda family: vision_model(tmp_path_factory.mktemp(family) / "model", family))


@pytest.fixture(scope="session")
def album(tmp_path_factory):
    """A folder with the pictures and the conversations about them. Tests do not change it."""
    return write_conversations(tmp_path_factory.mktemp("album")).parent


@pytest.fixture
def pictured(workspace, models):
    """A pipeline on the tiny Qwen 3 VL, with twelve rows that each have a picture of their own."""
    pipeline = Pipeline(workspace, models("qwen3_vl"))
    write_pictures(workspace, 12)
    rows = [
        {"image": f"pictures/{at}.png", "question": "What is it?", "answer": ("apple", "stone")[at % 2]}
        for at in range(12)
    ]
    write_rows(pipeline.data, rows)
    pipeline.base = pipeline.overrides("data.eval_rows=2", "train.lr=3e-3")
    return pipeline
