"""The Hub's client reads its settings on import, so each look-up runs in a process of its own."""

import json
import subprocess
import sys

import pytest

from tests.support import ROOT

LOOK_UP = """
import json, pathlib, sys
from ftpipe import InputError
from ftpipe.models.files import find_model
from ftpipe.models.settings import ModelSettings
from ftpipe.pipeline.cache_store import Store
from tests.support import Recorder

cache, settings, weights = json.loads(sys.argv[1])
try:
    model = find_model(ModelSettings(**settings), Store(pathlib.Path(cache), Recorder()))
    if weights:
        model.with_weights(Recorder())
    print(json.dumps({"weights": model.weights_digest, "tokenizer": model.tokenizer_digest, **model.config}))
except InputError as error:
    print(json.dumps({"error": str(error)}))
"""


def model_files(**config):
    return {
        "config.json": json.dumps({"model_type": "llama", **config}).encode(),
        "tokenizer.json": b"{}",
        "model.safetensors": b"weights",
        "pytorch_model.bin": b"pickled",
    }


@pytest.fixture
def look_up(hub, tmp_path):
    def found(name, revision=None, weights=False, **environment):
        request = json.dumps([str(tmp_path / "cache"), {"name": name, "revision": revision}, weights])
        command = [sys.executable, "-c", LOOK_UP, request]
        return json.loads(subprocess.check_output(command, cwd=ROOT, env={**hub.environment, **environment}))

    return found


@pytest.mark.shows("model.revision")
def test_a_revision_picks_the_commit(hub, look_up):
    new = hub.push("model", "org/tiny", model_files(age="new"))
    old = hub.push("model", "org/tiny", model_files(age="old"), ref="v1")
    latest, tagged = look_up("org/tiny"), look_up("org/tiny", "v1")
    assert (latest["age"], latest["weights"], tagged["age"], tagged["weights"]) == ("new", new, "old", old)
    assert latest["tokenizer"] == tagged["tokenizer"]


def test_weights_are_fetched_only_when_asked_for_and_a_second_look_needs_no_network(hub, look_up):
    hub.push("model", "org/tiny", model_files())
    first = look_up("org/tiny")
    assert sorted(hub.downloads) == ["config.json", "tokenizer.json"]
    assert "cannot be reached" in look_up("org/tiny", weights=True, HF_HUB_OFFLINE="1")["error"]
    hub.push("model", "org/tiny", model_files(age="newer"))
    assert look_up("org/tiny", weights=True) == first
    assert hub.downloads[2:] == ["model.safetensors"]
    hub.stop()
    assert look_up("org/tiny", weights=True) == first


def test_a_mirror_whose_index_is_ahead_of_its_files_serves_the_commit_that_it_has(hub, look_up):
    commit, hub.indexed["org/tiny"] = hub.push("model", "org/tiny", model_files()), "f" * 40
    assert look_up("org/tiny", weights=True)["weights"] == commit


@pytest.mark.slow
def test_each_failure_says_what_to_do(hub, look_up):
    hub.push("model", "org/tiny", model_files())
    hub.push("model", "org/gated", model_files())
    hub.gated.add("org/gated")
    hub.push("model", "org/gguf", {"config.json": b'{"model_type": "llama"}', "tiny.Q4_K_M.gguf": b"weights"})
    assert "holds GGUF files" in look_up("org/gguf")["error"] and "tiny.Q4_K_M.gguf" not in hub.downloads
    assert "is gated or closed to you" in look_up("org/gated")["error"]
    assert "not on the Hub. Check the spelling" in look_up("org/absent")["error"]
    assert "has no such revision" in look_up("org/tiny", "v9")["error"]
    assert "HF_HUB_OFFLINE" in look_up("org/tiny", HF_HUB_OFFLINE="1")["error"]
    hub.stop()
    assert "cannot be reached" in look_up("org/tiny")["error"]


def test_a_repository_with_only_pickled_weights_is_refused_before_any_are_fetched(hub, look_up):
    files = model_files()
    del files["model.safetensors"]
    commit = hub.push("model", "org/old", files)
    for _ in ("from the Hub", "from the cache"):
        error = look_up("org/old", weights=True)["error"]
        assert "only .bin weights" in error and f"from_pretrained('org/old', revision='{commit}')" in error
    assert sorted(hub.downloads) == ["config.json", "tokenizer.json"]


@pytest.mark.slow
def test_a_hub_that_has_had_too_many_requests_says_to_wait_or_log_in(hub, look_up):
    hub.push("model", "org/tiny", model_files())
    hub.limited = "model.safetensors"
    message = look_up("org/tiny", weights=True)["error"]
    assert "Wait a few minutes" in message and "hf auth login" in message
