"""An export that cannot work is refused before training."""

import shutil
from types import SimpleNamespace

import pytest

from ftpipe import InputError
from tests.exporters.test_merged import rewrite
from tests.support import tiny_model


@pytest.fixture
def refused(pipeline):
    def run(message, *settings):
        with pytest.raises(InputError, match=message):
            pipeline.run(*settings)
        assert not (pipeline.folder / ".ftpipe/train").exists()

    return run


@pytest.mark.parametrize(
    "setting", ["precision=bf16", "quantization=f16", "converter=convert.py", "ollama_name=mine", "hub_public=true"]
)
def test_a_setting_without_its_format(refused, setting):
    refused(f"export.{setting.partition('=')[0]}.* has no effect", f"export.{setting}")


def test_a_base_that_cannot_be_merged(refused, tmp_path):
    base = rewrite(
        tiny_model(tmp_path / "base"), lambda tensors: {**tensors, "model.norm.weight": tensors["lm_head.weight"] + 0}
    )
    refused("cannot be merged: .*model.norm.weight", f"model.name={base}", "export.formats=[merged]")


def test_the_disk_must_hold_the_caches_copy_and_the_runs_unless_they_are_there(refused, pipeline, monkeypatch):
    def leave(copies):
        free = int(copies * (pipeline.model / "model.safetensors").stat().st_size)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))

    leave(1.9)
    refused(r"The exports need 345\.3 kB", "export.formats=[merged]")
    leave(2)
    pipeline.run("export.formats=[merged]")
    leave(0)
    assert not pipeline.run("export.formats=[merged]").executed
    with pytest.raises(InputError, match=r"The exports need 172\.7 kB"):
        pipeline.run("export.formats=[merged]", "export.precision=bf16")
