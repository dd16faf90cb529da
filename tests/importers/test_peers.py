"""An imported recipe trains what the other trainer does: TRL is run here, and the other two were recorded."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest
import yaml
from safetensors.numpy import load_file

from ftpipe.cli.main import main
from tests.importers import observe_peer
from tests.importers.peer_cases import CASES, RECORDED, write_project
from tests.support import inside

ALL_CASES = [pytest.param(peer, name, id=f"{peer}-{name}") for peer, cases in CASES.items() for name in cases]
RECORDED_CASES = [case for case in ALL_CASES if case.values[0] != "trl"]


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    folders = {peer: tmp_path_factory.mktemp(peer) for peer in CASES}
    for peer, folder in folders.items():
        write_project(folder, peer)
    return folders


@pytest.fixture
def theirs(projects, peer, name, capsys):
    """What the peer trains. The config is imported as ours.yaml, in the current folder."""
    with inside(projects[peer]):
        os.environ.pop("FTPIPE_CACHE", None)
        seen = observe_peer.observe(peer, name) if peer == "trl" else _recorded(peer)[name]
        capsys.readouterr()
        status, (recipe, report) = main(["import", f"{name}.yaml"]), capsys.readouterr()
        assert status == 0, report
        Path("ours.yaml").write_text(recipe, encoding="utf-8")
        yield seen


def _recorded(peer):
    return json.loads((RECORDED / f"{peer}.json").read_text())


def our_sequences(capsys):
    status, (lines, report) = main(["inspect", "+recipe=ours.yaml", "--json"]), capsys.readouterr()
    assert status == 0, report
    return [(row["input_ids"], row["labels"]) for row in map(json.loads, lines.splitlines())]


@pytest.mark.shows("data.labelling", "data.turn_end_tokens", "model.added_tokens", "model.token_roles")
@pytest.mark.parametrize(("peer", "name"), RECORDED_CASES)
def test_the_ids_and_labels_are_the_recorded_ones(theirs, capsys):
    assert Counter(observe_peer.comparable(*each) for each in our_sequences(capsys)) == theirs["sequences"]


@pytest.mark.shows("train.warmup_rule", "method.token_rows")
@pytest.mark.slow_variants
@pytest.mark.parametrize(("peer", "name"), ALL_CASES[::-1])
def test_a_run_has_the_peers_tokens_steps_rates_and_parameters(theirs, name, capsys):
    sequences = our_sequences(capsys)
    ours = Counter(observe_peer.comparable(*each) for each in sequences)
    assert ours == theirs["sequences"]

    assert main(["+recipe=ours.yaml", f"output=runs/{name}", "device=cpu", "device.precision=fp32"]) == 0

    run = Path("runs", name)
    steps = [line for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if "lr" in line]
    train = yaml.safe_load((run / "config.yaml").read_text())["train"]
    assert [step["lr"] for step in steps] == pytest.approx(theirs["rates"], rel=1e-5)
    optimizer = ("adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "max_grad_norm")
    assert [train[key] for key in optimizer] == theirs["optimizer"]
    # The rows come in another order, so a step's labels are compared on average.
    labelled_share = sum(each.count("*") for each in ours.elements()) / sum(len(ids) for ids, _ in sequences)
    labels = labelled_share * sum(step["tokens"] for step in steps)
    assert labels == pytest.approx(sum(theirs["labels_in_step"]), rel=0.15)
    assert sum(each.size for each in load_file(run / "checkpoint/weights.safetensors").values()) == theirs["parameters"]
    assert ("router_loss" in steps[0]) == bool(theirs["router_loss"])
    if name.endswith("whole_batch"):
        assert [step["loss"] for step in steps] == pytest.approx(theirs["losses"], abs=2e-3)
