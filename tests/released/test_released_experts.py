"""Runs of 6b36cf5 on a mixture of experts stay as they were, although experts now train."""

import json
import shutil
from pathlib import Path

import pytest

import ftpipe
from tests.released.project import HERE, ON_EXPERTS, PLACE, losses_of, printed, record_of, unpacked
from tests.support import Run

pytestmark = pytest.mark.xdist_group("released")


@pytest.fixture
def continued(workspace, monkeypatch):
    """The losses with which the release itself continued each run. Its project is the current folder."""
    with unpacked("6b36cf5", "experts"):
        monkeypatch.chdir(PLACE)
        yield json.loads((HERE / "6b36cf5" / "experts.json").read_text())


@pytest.mark.slow_variants
@pytest.mark.parametrize("name", ON_EXPERTS)
def test_without_its_cache_it_merges_continues_and_reproduces(continued, name):
    shutil.rmtree(".ftpipe")
    folder = Path("runs", name)
    printed("export", folder, "export.formats=[adapter,merged]")
    assert [each["check"]["status"] for each in record_of(folder)["exports"].values()] == ["passed"] * 2
    printed("continue", folder, "train.max_steps=5", "output=continued")
    assert losses_of("continued") == pytest.approx(continued[name], rel=1e-4)
    on_cpu = "device=cpu", "device.precision=fp32", "device.threads=1", "until=train"
    run = Run.of(ftpipe.run([f"+recipe={name}.yaml", *on_cpu]))
    assert run.losses == pytest.approx(losses_of(folder), rel=1e-4)


@pytest.mark.shows("method.legacy_experts")
def test_its_command_keeps_its_own_folder_and_trains_the_experts_in_a_new_one(continued, capsys):
    line, before = [*ON_EXPERTS["qlora"].split(), "until=train"], record_of("runs/qlora")
    kept = Run.of(ftpipe.run([*line, "output=runs/qlora"]))
    assert "train" not in kept.executed and kept.record["train_key"] == before["train_key"]
    assert "method.legacy_experts=true (now false)" in capsys.readouterr().err.partition("keeps them: ")[2]
    line.append("data.hold_out_by=position")
    assert Run.of(ftpipe.run([*line, "method.legacy_experts=true"])).losses == pytest.approx(kept.losses, rel=1e-4)
    new = Run.of(ftpipe.run(line))
    assert new.executed == ["train"] and new.record["training"]["expert_ranks"] == [1]
    # The base is another one too, now that its experts are in 4 bits.
    assert new.record["eval_loss"]["before"] != pytest.approx(before["eval_loss"]["before"], rel=1e-5)
    assert "legacy_experts: false" in printed("share", new.path)
