"""Which tokenizers are refused when a model's is loaded, and with what advice."""

import json

import pytest
from tokenizers import normalizers, pre_tokenizers
from transformers import AutoTokenizer
from transformers.models.auto import tokenization_auto

from ftpipe import InputError
from ftpipe.data.tokenizer import load_tokenizer
from tests.exporters.gguf_support import byte_level, edit_json, files_of, sentencepiece
from tests.support import tiny_model, tiny_tokenizer

TEXT = "Two words, and more."


@pytest.fixture
def saved(tmp_path):
    def save(tokenizer, family="llama", **changes):
        tokenizer.save_pretrained(folder := tmp_path / "model")
        (folder / "config.json").write_text(json.dumps({"model_type": family}))
        edit_json(folder / "tokenizer_config.json", **changes)
        return files_of(folder)

    return save


def changed(**parts):
    tokenizer = tiny_tokenizer()
    for name, part in parts.items():
        setattr(tokenizer.backend_tokenizer, name, part)
    return tokenizer


@pytest.mark.parametrize(
    ("make", "changes"),
    [
        *((lambda spacing=spacing: sentencepiece(spacing), {}) for spacing in ("first", "always", "every", "never")),
        (lambda: sentencepiece("first"), {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        (lambda: byte_level(normalizer=normalizers.NFC(), adds_bos=True), {}),
        (lambda: byte_level(normalizer=normalizers.NFKC()), {"clean_up_tokenization_spaces": True}),
        (lambda: changed(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)), {}),
        # DeepSeek's, which the pinned transformers loads right.
        (byte_level, {"tokenizer_class": "LlamaTokenizerFast"}),
    ],
)
def test_a_healthy_tokenizer_is_accepted(saved, make, changes):
    tokenizer = make()
    loaded = load_tokenizer(saved(tokenizer, **changes), False)
    assert loaded.encode(TEXT) == tokenizer.encode(TEXT)


def test_a_byte_level_tokenizer_that_its_class_rebuilds_is_refused_before_training(pipeline, tmp_path):
    model = tiny_model(tmp_path / "base")
    edit_json(model / "tokenizer_config.json", tokenizer_class="GemmaTokenizerFast", unk_token="<|endoftext|>")
    rebuilt = AutoTokenizer.from_pretrained(model)
    assert " " not in rebuilt.decode(rebuilt.encode(TEXT))
    with pytest.raises(InputError, match=r"does not give back the text.*as a GemmaTokenizer.*PreTrainedTokenizerFast"):
        pipeline.run(f"model.name={model}")
    assert not (pipeline.folder / ".ftpipe/train").exists()
    edit_json(model / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    assert pipeline.run(f"model.name={model}", "until=tokenize").record["status"] == "done"


@pytest.mark.parametrize(
    "parts",
    [{"normalizer": normalizers.Lowercase()}, {"normalizer": normalizers.Replace("\n", " ")}, {"decoder": None}],
)
def test_a_file_that_loses_text_is_refused(saved, parts):
    with pytest.raises(InputError, match=r"comes back as .*Put a tokenizer\.json that keeps"):
        load_tokenizer(saved(changed(**parts)), False)


def test_a_tekken_file_is_passed_over_where_mistral_common_is_installed(saved, monkeypatch):
    asked = []

    def as_if_installed(_, mistral_format=None, **options):
        asked.append(mistral_format)
        return mistral_format is not False

    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(tokenization_auto, "_use_mistral_format", as_if_installed)
    tokenizer = load_tokenizer(saved(byte_level(), "mistral"), False)
    assert asked == [False] and tokenizer.encode(TEXT) == byte_level().encode(TEXT)
    # It would be saved with the tokenizer, which is in keys.
    assert "mistral_format" not in tokenizer.init_kwargs


def test_trusting_is_advised_only_for_declared_code_that_is_not_trusted_yet(saved, monkeypatch):
    def fail(*_, **options):
        raise ValueError("A kernel needs trust_remote_code=True.")

    own = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}
    with pytest.raises(InputError, match=r"add model\.trust_remote_code=true"):
        load_tokenizer(saved(tiny_tokenizer(), "own", **own), False)
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", fail)
    for changes, is_trusted in (({}, False), (own, True)):
        with pytest.raises(InputError, match=r"Cannot load the tokenizer .*A kernel needs"):
            load_tokenizer(saved(tiny_tokenizer(), **changes), is_trusted)
