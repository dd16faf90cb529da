"""The group files and Hydra's own flags."""

import logging
import re

import pytest
import yaml

from ftpipe.cli.main import main
from ftpipe.config import CONF
from ftpipe.pipeline.unused_settings import SELECTORS

GROUP_FILES = [path for key in SELECTORS for path in sorted((CONF / key.partition(".")[0]).glob("*.yaml"))]


@pytest.fixture
def printed(workspace, capsys):
    def run(*arguments):
        assert main(arguments) == 0
        return capsys.readouterr().out

    return run


def test_a_group_file_shows_only_what_its_choice_takes():
    lora, osft = (yaml.safe_load((CONF / f"method/{name}.yaml").read_bytes()) for name in ("lora", "osft"))
    assert (lora["rank"], lora["alpha"], osft["unfreeze_rank_ratio"]) == (16, 32, 0.25)
    assert "rank" not in osft and "double_quant" not in lora


@pytest.mark.parametrize("path", GROUP_FILES, ids=lambda path: f"{path.parent.name}={path.stem}")
def test_a_copy_of_a_group_file_is_a_preset_that_means_the_same(config, write, path):
    group = path.parent.name
    write(f"own/{group}/mine.yaml", path.read_text(encoding="utf-8"))
    assert config(f"{group}=mine", config_dir="own") == config(f"{group}={path.stem}")


@pytest.mark.parametrize("picks", [[], ["method=lora"]], ids=["by default", "by name"])
def test_an_edited_preset_under_a_bundled_name_is_refused(config, refusal, write, picks):
    text = (CONF / "method" / "lora.yaml").read_text(encoding="utf-8")
    write("own/method/lora.yaml", text)
    assert config(*picks, config_dir="own") == config(*picks)
    write("own/method/lora.yaml", text.replace("rank: 16", "rank: 2"))
    message = refusal(*picks, config_dir="own")
    assert "own/method/lora.yaml has no effect" in message and "method=mine" in message


def test_a_shown_default_does_not_count_as_set(composed, write):
    recipe = write("r.yaml", "method: {rank: 4, alpha: 8}\ndevice: {precision: fp16}")
    found = composed(f"+recipe={recipe}", "method=dora", "device=mlx")
    assert (found.config.method.rank, found.config.device.precision, found.notes) == (4, "fp16", [])
    write("own/method/usual_rank.yaml", "defaults: [lora, _self_]\nrank: 16")
    method = composed(f"+recipe={recipe}", "method=usual_rank", config_dir="own").config.method
    assert (method.rank, method.alpha) == (16, 8)


def test_cfg_prints_hydras_settings_or_a_package(printed):
    typed = ["+recipe=llama_qlora", "hydra.sweep.dir=out/${hydra.job.name}"]
    hydra = yaml.safe_load(printed("--cfg", "hydra", *typed))
    assert list(hydra) == ["hydra"] and hydra["hydra"]["sweep"]["dir"] == "out/${hydra.job.name}"
    assert hydra["hydra"]["runtime"]["choices"]["method"] == "qlora"
    assert printed("--cfg", "hydra", "--resolve", "--package", "hydra.sweep.dir", *typed) == "out/ftpipe\n"
    assert yaml.safe_load(printed("-c", "all", *typed)) == hydra | yaml.safe_load(printed("-c", "job", typed[0]))
    assert printed("-c", "job", "-p", "method", "method=full") == "# @package method\nname: full\nvision: frozen\n"


def test_info_shows_the_presets_that_a_recipe_picked_and_the_final_config(printed, write):
    write("own/site/cluster.yaml", "# @package _global_\nseed: 7")
    typed, handlers = ["-cd", "own", "+recipe=llama_qlora", "+site=cluster", "method.rank=4"], logging.root.handlers[:]
    everything = printed(*typed, "--info")
    assert everything.count("Defaults Tree") == everything.count("Installed Hydra Plugins") == 1
    assert re.search(r"command-line \| file://\S+/own", everything)
    assert everything.endswith(printed("--cfg", "job", *typed))
    assert re.search(r"method: qlora\n(.*\n)* +site: cluster\n", printed("--info", "defaults-tree", *typed))
    assert re.search(r"^hydra/launcher: .*slurm", printed("--hydra-help"), re.MULTILINE)
    assert logging.root.handlers == handlers


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--cfg job --package methd", "Did you mean method?"),
        ("--package method", "Write --cfg job --package method"),
        ("--cfg hydra hydra.nope=1", "hydra.nope"),
        ("--info config train.lrr=1", "Did you mean train.lr?"),
        ("-m --info", "cannot be combined"),
    ],
)
def test_a_mistake_with_these_flags_is_explained(workspace, capsys, arguments, message):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
