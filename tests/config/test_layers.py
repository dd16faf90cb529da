"""The later layer really wins."""

import pytest


def test_defaults_then_recipe_then_command_line(config, write):
    recipe = write("r.yaml", "train: {lr: 1e-3, batch_size: 2}")
    for lines in ([f"+recipe={recipe}", "train.lr=5e-4"], ["train.lr=5e-4", f"+recipe={recipe}"]):
        train = config(*lines).train
        assert (train.lr, train.batch_size, train.schedule) == (5e-4, 2, "cosine")
    assert config(f"+recipe={recipe}", "~train.batch_size").train.batch_size == 8


def test_switching_the_method_drops_its_settings_and_says_so(composed):
    found = composed("+recipe=llama_qlora", "method=full")
    assert (found.config.method.name, found.config.export.formats) == ("full", ["merged"])
    assert "Dropped method.rank=16 (set in recipe llama_qlora): it does not apply with method=full." in found.notes
    lora = composed("+recipe=llama_qlora", "method=lora")
    assert [note.split()[1] for note in lora.notes] == ["method.double_quant=true"]


def test_an_inherited_adapter_export_yields_to_full(config, write):
    recipe = write("r.yaml", "export: {formats: [adapter]}")
    assert config(f"+recipe={recipe}", "method=full").export.formats == ["merged"]


@pytest.mark.parametrize("picked", ["", "defaults: [{override /model: qwen2_5_7b}]\n"])
@pytest.mark.parametrize("switch", ["model.name=HuggingFaceTB/SmolLM2-360M-Instruct", "model=smollm2_360m"])
def test_another_model_drops_the_revision(composed, write, picked, switch):
    recipe = write("r.yaml", picked + "model: {revision: abc, chat_template: chatml}")
    found = composed(f"+recipe={recipe}", switch)
    model = found.config.model
    assert (model.name, model.revision, model.chat_template) == ("HuggingFaceTB/SmolLM2-360M-Instruct", None, None)
    assert len(found.notes) == 2


def test_naming_the_same_model_keeps_the_revision(config, write):
    recipe = write("r.yaml", "model: {revision: abc}")
    assert config(f"+recipe={recipe}", "model=smollm2_135m").model.revision == "abc"


def test_another_data_path_drops_what_described_the_old_one(composed):
    found = composed("data=gsm8k", "data.path=mine.jsonl")
    assert (found.config.data.subset, found.config.data.eval_split) == (None, None)
    assert "Dropped data.subset=main (set by data=gsm8k): data.path changed." in found.notes
    assert composed("+recipe=quickstart", "data.path=mine.jsonl").config.data.eval_path is None


@pytest.mark.parametrize("path", ["", ", path: '???'"])
def test_a_recipe_that_leaves_the_data_open_keeps_its_columns(config, write, path):
    recipe = write("r.yaml", "data: {columns: {prompt: a, answer: b, system: c}" + path + "}")
    found = config(f"+recipe={recipe}", "data.path=mine.csv", "data.columns.answer=d", "~data.columns.system")
    assert found.data.columns == {"prompt": "a", "answer": "d"}


def test_a_preset_replaces_an_earlier_preset_whole(config, write):
    recipe = write("r.yaml", "defaults: [{override /data: gsm8k}]\ndata: {split: 'train[:5]', max_length: 99}")
    data = config(f"+recipe={recipe}", "data=alpaca").data
    assert (data.path, data.max_length) == ("yahma/alpaca-cleaned", 99)
    assert (data.subset, data.split, data.eval_rows) == (None, None, None)


def test_steps_and_epochs_clear_each_other(config):
    train = config("+recipe=two_step_sft", "train.epochs=2").train
    assert (train.epochs, train.max_steps) == (2, None)
    train = config("+recipe=dials", "train.max_steps=7").train
    assert (train.epochs, train.max_steps) == (None, 7)


def test_turning_evaluation_off_drops_inherited_uses_of_it(config):
    assert config("+recipe=quickstart", "data.eval_rows=0").train.show_answers == 0


def test_a_typed_setting_that_the_recipe_makes_idle_is_refused(refusal, write):
    recipe = write("r.yaml", "defaults: [{override /method: full}]")
    assert "has no effect with method=full" in refusal(f"+recipe={recipe}", "method.rank=4")


def test_config_dir_adds_presets_recipes_and_groups(config, write):
    write("own/model/mine.yaml", "defaults: [smollm2_135m_base, _self_]\ntrust_remote_code: true")
    write("own/recipes/short.yaml", "train: {max_steps: 2}")
    write("own/site/cluster.yaml", "# @package _global_\ncache: /scratch\ntrain: {max_steps: 9}")
    found = config("model=mine", "+recipe=short", "+site=cluster", config_dir="own")
    assert (found.model.name, found.model.trust_remote_code) == ("HuggingFaceTB/SmolLM2-135M", True)
    assert (found.cache, found.train.max_steps, found.method.name) == ("/scratch", 2, "lora")


@pytest.mark.parametrize(
    "head", ["", "defaults: [config, _self_]\n", "defaults: [{override /method: qlora}, _self_]\n"]
)
def test_an_own_primary_config_composes_with_the_bundled_defaults(config, write, head):
    write("own/mine.yaml", head + "method: {rank: 4}\noutput: here")
    own = {"config_dir": "own", "config_name": "mine"}
    found = config(**own)
    assert (found.model.name, found.method.rank, found.output) == ("HuggingFaceTB/SmolLM2-135M-Instruct", 4, "here")
    assert found.method.name == ("qlora" if "qlora" in head else "lora")
    assert config("method=full", **own).method.name == "full"


@pytest.mark.parametrize("folder", ["own", "config"])
def test_the_command_that_reproduces_a_run_keeps_its_config_dir(composed, write, folder):
    write(f"{folder}/site/cluster.yaml", "# @package _global_\nseed: 7")
    found = composed("+site=cluster", config_dir=folder, config_name="config")
    assert found.command == f"ftpipe --config-dir={folder} +site=cluster"


def test_faults_in_a_config_dir_are_explained(refusal, write):
    write("own/model/typo.yaml", "nmae: x")
    write("own/model/broken.yaml", "name: [")
    assert "Did you mean model.name?" in refusal("model=typo", config_dir="own")
    assert "broken.yaml" in refusal("model=broken", config_dir="own")
    assert "is not a folder" in refusal(config_dir="absent")
    assert "There is no config absent" in refusal(config_dir="own", config_name="absent")
