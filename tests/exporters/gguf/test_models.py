"""Each family and each kind of tokenizer, as real llama.cpp reads it, against transformers."""

import gguf
import pytest
from tokenizers import normalizers, pre_tokenizers
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from ftpipe import FtpipeError
from ftpipe.exporters.gguf.check import llama_server, probe_logits
from ftpipe.exporters.gguf.export import GgufFormat
from ftpipe.exporters.gguf.tokenization import TEKKEN
from tests.data.labelling import trl_template, user
from tests.exporters.gguf_support import (
    TEXTS,
    byte_level,
    kl,
    needs_llama_cpp,
    plain_log_probabilities,
    save_model,
    sentencepiece,
    split,
    untrained,
)
from tests.exporters.measuring import with_format
from tests.support import CHATML

pytestmark = needs_llama_cpp

LLAMA_3_PATTERN = TikTokenConverter().pattern
SHORT = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA_3_ROPE = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT}
GEMMA = {"num_hidden_layers": 7, "head_dim": 32, "sliding_window": 12, "query_pre_attn_scalar": 20}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
MODELS = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3, tied": ("llama", {"rope_parameters": LLAMA_3_ROPE, "tie_word_embeddings": True}),
    "mistral with wide heads": ("mistral", {"head_dim": 32}),
    "mistral with a tower": ("mistral3", {"model_type": "mistral"}),
    "qwen2": ("qwen2", {}),
    "qwen3 with yarn": (
        "qwen3",
        {"head_dim": 32, "max_position_embeddings": 256, "rope_parameters": {"rope_type": "yarn", **SHORT}},
    ),
    "gemma3": ("gemma3_text", {**GEMMA, "final_logit_softcapping": 3.0}),
    "gemma3 with a tower": ("gemma3", {**GEMMA, "rope_parameters": GEMMA_ROPE}),
}
SPELT_ROLES = (
    "{% for message in messages %}{{ 'Role ' + message.role + ':\\n' + message.content + eos_token + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'Role assistant:\\n' }}{% endif %}"
)
INSTRUCTIONS = (
    "{{ bos_token }}{% for message in messages %}{% if message.role == 'user' %}[INST] {{ message.content }}[/INST]"
    "{% else %} {{ message.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
WITH_BOS = "{{ bos_token }}" + CHATML
TOKENIZERS = {
    "gpt-2": lambda: byte_level(use_regex=True),
    "smollm": lambda: byte_level(pre_tokenizers.Digits(individual_digits=True), use_regex=True),
    "llama 3": lambda: byte_level(split(LLAMA_3_PATTERN), ignore_merges=True, adds_bos=True, template=WITH_BOS),
    "llama 3, by merges, with an unused BOS": lambda: byte_level(split(LLAMA_3_PATTERN), adds_bos=True),
    "qwen": lambda: byte_level(split(PRETOKENIZE_REGEX), normalizer=normalizers.NFC()),
    "tekken": lambda: byte_level(split(TEKKEN), ignore_merges=True, adds_bos=True, template=WITH_BOS),
    "gemma": lambda: sentencepiece("never", trl_template("gemma3")),
    "llama 2": lambda: sentencepiece("every", WITH_BOS),
    "mistral": lambda: sentencepiece("always", INSTRUCTIONS),
    "a space at the start only": lambda: sentencepiece("first", SPELT_ROLES),
}


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_computes_the_logits_of_transformers(tmp_path, recorder, name):
    family, config = MODELS[name]
    model = save_model(tmp_path / "model", TOKENIZERS["qwen"](), family, **config)
    trained = untrained(tmp_path / "model")
    GgufFormat().preflight(trained.base, trained.settings, False)
    GgufFormat().write(trained, tmp_path / "model.gguf", recorder)
    expected = plain_log_probabilities(model, trained.prompt_format.probe)
    assert probe_logits(trained, tmp_path / "model.gguf") == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_llama_cpp_makes_the_tokens_of_transformers_from_a_conversation(tmp_path, recorder, name):
    save_model(tmp_path / "model", TOKENIZERS[name]())
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    GgufFormat().write(untrained(tmp_path / "model"), tmp_path / "model.gguf", recorder)
    with llama_server(tmp_path / "model.gguf") as server:
        # llama.cpp cannot add a space only where there is none, as Mistral's tokenizer does after an added token.
        for text in [*TEXTS, "a<think> b" if name == "mistral" else "a<think>b"]:
            prompt = server.post("/apply-template", {"messages": [user(text)]})["prompt"]
            ids = server.post("/tokenize", {"content": prompt, "add_special": True})["tokens"]
            expected = tokenizer.apply_chat_template([user(text)], add_generation_prompt=True)["input_ids"]
            assert tokenizer.convert_ids_to_tokens(ids) == tokenizer.convert_ids_to_tokens(expected)


def test_raw_text_gets_its_bos_and_its_leading_space(tmp_path, recorder):
    save_model(tmp_path / "model", tokenizer := sentencepiece("first", None))
    GgufFormat().write(untrained(tmp_path / "model", is_chat=False), tmp_path / "model.gguf", recorder)
    with llama_server(tmp_path / "model.gguf") as server:
        for text in TEXTS:
            assert server.post("/tokenize", {"content": text, "add_special": True})["tokens"] == tokenizer.encode(text)


def test_the_check_fails_where_llama_cpp_makes_other_tokens(tmp_path, recorder):
    save_model(tmp_path / "model", TOKENIZERS["gpt-2"]())
    trained = untrained(tmp_path / "model")
    GgufFormat().write(trained, tmp_path / "model.gguf", recorder)
    TOKENIZERS["smollm"]().save_pretrained(tmp_path / "other")
    with pytest.raises(FtpipeError, match="cuts a prompt into other tokens than training did"):
        probe_logits(with_format(trained, tokenizer_folder=tmp_path / "other"), tmp_path / "model.gguf")


def test_the_check_reports_a_file_that_llama_cpp_cannot_load(tmp_path, recorder):
    save_model(tmp_path / "model", TOKENIZERS["gpt-2"]())
    trained, path = untrained(tmp_path / "model"), tmp_path / "model.gguf"
    GgufFormat().write(trained, path, recorder)
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(FtpipeError, match=r"(?s)llama-server did not start.*failed to load"):
        probe_logits(trained, path)


@pytest.mark.shows("export.quantization")
def test_coarser_quantizations_are_smaller_and_further_from_the_model(tmp_path, recorder):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
    model = save_model(tmp_path / "model", TOKENIZERS["gpt-2"](), **sizes)
    distances, lengths = [], []
    for name, kind in {"f16": "F16", "bf16": "BF16", "q8_0": "Q8_0", "q4_k_m": "Q4_K"}.items():
        trained, path = untrained(tmp_path / "model", quantization=name), tmp_path / "out" / "model.gguf"
        GgufFormat().write(trained, path, recorder)
        assert list(path.parent.iterdir()) == [path]
        kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
        assert (kinds["blk.0.attn_q.weight"], kinds["output_norm.weight"]) == (kind, "F32")
        distances.append(kl(plain_log_probabilities(model, trained.prompt_format.probe), probe_logits(trained, path)))
        lengths.append(path.stat().st_size)
        assert lengths[-1] < GgufFormat().size(model.num_parameters(), trained.settings, "fp32")
    assert max(distances[:2]) < distances[2] < distances[3] < 0.05
    assert lengths[0] == lengths[1] > lengths[2] > lengths[3]
