import json
import shutil

import pytest

from ftpipe import InputError
from ftpipe.cli.main import main
from ftpipe.models.files import find_model
from ftpipe.models.settings import ModelSettings
from ftpipe.pipeline.cache_store import Store


@pytest.fixture
def copy(model_folder, workspace):
    return shutil.copytree(model_folder, workspace / "model")


@pytest.fixture
def find(workspace, recorder):
    return lambda name, **more: find_model(ModelSettings(str(name), **more), Store(workspace / "cache", recorder))


def test_fingerprints_follow_content_and_not_place(find, copy, model_folder):
    def fingerprints(folder):
        return find(folder).tokenizer_digest, find(folder).weights_digest

    tokenizer, weights = fingerprints(model_folder)
    assert fingerprints(copy) == (tokenizer, weights)
    (copy / "model.safetensors").write_bytes(b"other")
    same_tokenizer, other_weights = fingerprints(copy)
    assert same_tokenizer == tokenizer and other_weights != weights
    (copy / "chat_template.jinja").write_text("other")
    assert find(copy).tokenizer_digest != tokenizer and find(copy).weights_digest == other_weights
    assert find(copy).context_length == 4096


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "no readable config.json"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
    ],
)
def test_models_that_cannot_be_trained_are_refused(find, copy, config, message):
    (copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        find(copy)


def test_other_faults_of_a_folder(find, copy, recorder):
    with pytest.raises(InputError, match="is not a folder"):
        find("./absent")
    with pytest.raises(InputError, match="no effect on the folder"):
        find(copy, revision="main")
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    with pytest.raises(InputError, match="no pickled weights"):
        find(copy).with_weights(recorder)
    (copy / "tiny.Q4_K_M.gguf").touch()
    with pytest.raises(InputError, match="holds GGUF files"):
        find(copy)


@pytest.mark.parametrize("command", [[], ["plan"]])
def test_pickled_weights_are_refused_before_the_data_is_read(pipeline, copy, capsys, command):
    (copy / "model.safetensors").rename(copy / "pytorch_model-00001-of-00001.bin")
    pipeline.data.write_text("not JSON\n")
    assert main([*command, *pipeline.overrides(f"model.name={copy}")]) == 2
    said = capsys.readouterr().err
    assert "only .bin weights" in said and "save_pretrained('converted')" in said
