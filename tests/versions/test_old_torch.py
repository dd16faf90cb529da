"""What an old torch cannot do is refused from its version alone."""

import json
from dataclasses import replace

import pytest

from ftpipe import InputError
from ftpipe.backends import compatibility
from ftpipe.cli.main import main
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.hardware.selection import Device, choose_device
from tests.cli.test_plan import large  # noqa: F401
from tests.support import ROOT


@pytest.fixture
def install_torch(monkeypatch):
    return lambda version: monkeypatch.setattr(compatibility, "version_of", lambda package: version)


def check(*overrides):
    config = compose(HydraApp(), overrides).config
    precision = "bf16" if config.device.precision == "auto" else config.device.precision
    compatibility.check_torch(Device(config.device.kind, precision), config.engine, config.method)


@pytest.mark.parametrize(
    ("version", "typed", "needed"),
    [
        ("2.6.0+hpu.1.21", "device=hpu", "2.8"),
        ("2.7.1", "device=cuda method=dora device.precision=fp16", "2.8"),
        ("2.7.1", "device=cpu", "2.8"),
        ("2.6.0", "device=cpu method=full", "2.7"),
        ("2.7.0", "device=cpu method=full", None),
        ("2.6.0", "device=hpu device.precision=fp32", None),
        ("2.8.0a0+5228986", "device=hpu", None),
        ("2.10.0", "device=hpu", None),
        (None, "device=hpu", None),
    ],
)
def test_fsdp_is_refused_only_where_torch_is_too_old(install_torch, version, typed, needed):
    install_torch(version)
    if needed:
        with pytest.raises(InputError, match=f"needs torch {needed} or later.* Use engine=.*zero3") as raised:
            check("engine=fsdp", *typed.split())
        assert version in str(raised.value)
        check("engine=zero3", *typed.split())
    else:
        check("engine=fsdp", *typed.split())


def test_no_gaudi_recipe_is_refused_with_the_oldest_torch(install_torch):
    install_torch("2.6.0+hpu.1.21")
    recipes = [path.stem for path in (ROOT / "recipes").glob("hpu_*.yaml")]
    assert recipes
    for recipe in [*recipes, "llama_qlora"]:
        check(f"+recipe={recipe}", "device=hpu")


def test_a_run_and_its_plan_are_refused_before_any_download_and_without_importing_torch(pipeline, hub):
    (pipeline.folder / "site/torch-2.7.1.dist-info").mkdir(parents=True)
    (pipeline.folder / "site/torch-2.7.1.dist-info/METADATA").write_text("Name: torch\nVersion: 2.7.1\n")
    (pipeline.folder / "site/torch.py").write_text("raise SystemExit('torch was imported')")
    hub.push("model", "acme/model", {path.name: path.read_bytes() for path in pipeline.model.iterdir()})
    typed = pipeline.overrides("model.name=acme/model", "engine=fsdp", "device.precision=bf16")
    for command in ([], ["plan"]):
        done = pipeline.command(*command, *typed, env=hub.environment | {"PYTHONPATH": "site"})
        assert done.returncode == 2 and "needs torch 2.8 or later" in done.stderr
    assert not hub.downloads


def test_the_data_can_still_be_tokenized_for_another_machine(pipeline, install_torch):
    install_torch("2.6.0")
    assert pipeline.run("engine=fsdp", "until=tokenize").record["status"] == "done"


def test_plan_does_not_suggest_it(pipeline, large, install_torch, monkeypatch, capsys):  # noqa: F811
    monkeypatch.setattr(
        "ftpipe.runs.context.choose_device", lambda *given, **more: replace(choose_device(*given, **more), count=8)
    )
    for version, change in {"2.8.0": "engine=fsdp", "2.7.1": "method=qlora"}.items():
        install_torch(version)
        assert main(["plan", "--json", "--memory=16GB", *pipeline.overrides(*large)]) == 0
        assert json.loads(capsys.readouterr().out)["memory"]["change"] == [change]
