"""Qwen 3 MoE, Qwen 3.5 and Gemma 4, in the shapes in which they are published, in real llama.cpp and Ollama."""

import subprocess

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import normalizers, pre_tokenizers
from transformers import AutoConfig, AutoTokenizer, Qwen3_5Tokenizer
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from ftpipe import InputError
from ftpipe.exporters.gguf.check import llama_server, probe_logits
from ftpipe.exporters.gguf.export import GgufFormat
from ftpipe.exporters.ollama.export import OllamaFormat, check_modelfile, installed_version, private_ollama
from ftpipe.exporters.settings import ExportSettings
from tests.data.labelling import trl_template, user
from tests.exporters.gguf_support import (
    TEXTS,
    byte_level,
    files_of,
    gemma4_tokenizer,
    kl,
    needs_llama_cpp,
    needs_ollama,
    plain_log_probabilities,
    save_model,
    split,
    untrained,
)
from tests.exporters.measuring import with_format
from tests.support import CHATML

ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_3_MOE = {**ROUTED, "head_dim": 32, "norm_topk_prob": True}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25, "mrope_interleaved": True}
QWEN_3_5 = {
    "num_hidden_layers": 4,
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {**ROPE, "mrope_section": [6, 1, 1]},
}
QWEN_3_5_MOE = {**QWEN_3_5, **ROUTED, "shared_expert_intermediate_size": 64}
YARN = {**ROPE, "rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
PAIR = ["sliding_attention", "full_attention"]
GEMMA_4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 12, "layer_types": PAIR, "initializer_range": 0.05}
# As E2B, 31B and 26B-A4B.
EDGE = {
    **GEMMA_4,
    "num_hidden_layers": 5,
    "layer_types": [PAIR[0], *PAIR * 2],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "final_logit_softcapping": 3.0,
}
K_IS_V = {**GEMMA_4, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_4_MOE = {**K_IS_V, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
MODELS = {
    "qwen3 with experts apart": ("qwen3_moe", QWEN_3_MOE),
    "qwen3 with experts stacked": ("qwen3_moe", {**QWEN_3_MOE, "stacked": True}),
    "qwen3.5 with yarn": ("qwen3_5_text", {**QWEN_3_5, "rope_parameters": YARN, "max_position_embeddings": 256}),
    "qwen3.5 with a tower": ("qwen3_5", {**QWEN_3_5, "tie_word_embeddings": True}),
    "qwen3.5 with experts apart": ("qwen3_5_moe_text", {**QWEN_3_5_MOE, "full_attention_interval": 2}),
    "qwen3.5 with experts and a tower": ("qwen3_5_moe", {**QWEN_3_5_MOE, "stacked": True}),
    "gemma4 with shared layers and a tower": ("gemma4", EDGE),
    "gemma4 with experts": ("gemma4_text", GEMMA_4_MOE),
    # With logits so large that a cap would show.
    "gemma4 unified": ("gemma4_unified", {**K_IS_V, "initializer_range": 0.15}),
}


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def qwen_tokenizer(template):
    return byte_level(split(PRETOKENIZE_REGEX), normalizer=normalizers.NFC(), template=template)


def published(folder, name, tokenizer=None, **options):
    """Return the model, and an export's inputs. The files also hold what transformers never loads."""
    family, config = MODELS[name]
    if family.startswith("gemma4"):
        tokenizer = tokenizer or gemma4_tokenizer(trl_template("gemma4_v5"))
        config = {**config, "vocab_size_per_layer_input": len(tokenizer) + 5, "pad_token_id": tokenizer.pad_token_id}
        unused, stop = ["model.language_model.layers.4.self_attn.k_proj.weight"] * (family == "gemma4"), "<turn|>"
    else:
        tokenizer = tokenizer or qwen_tokenizer(trl_template("qwen3" if family == "qwen3_moe" else "qwen3_5_think"))
        unused, stop = ["mtp.fc.weight", "mtp.layers.0.mlp.experts.0.gate_proj.weight"], "<|im_end|>"
    model = save_model(folder / "model", tokenizer, family, **config)
    file = folder / "model" / "model.safetensors"
    save_file(load_file(file) | {each: torch.ones(32, 64) for each in unused}, file, {"format": "pt"})
    return model, untrained(folder / "model", stop=stop, **options)


@needs_llama_cpp
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_computes_the_logits_of_transformers(tmp_path, recorder, name):
    model, trained = published(tmp_path, name)
    GgufFormat().preflight(trained.base, trained.settings, False)
    GgufFormat().write(trained, tmp_path / "model.gguf", recorder)
    expected = plain_log_probabilities(model, trained.prompt_format.probe)
    assert probe_logits(trained, tmp_path / "model.gguf") == pytest.approx(expected, abs=0.03)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "quantization"), [("qwen3.5 with experts apart", "q8_0"), ("gemma4 with experts", "q4_k_m")]
)
def test_experts_are_quantized_and_routers_are_not(tmp_path, recorder, name, quantization):
    model, trained = published(tmp_path, name, quantization=quantization)
    GgufFormat().write(trained, path := tmp_path / "model.gguf", recorder)
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert kinds["blk.0.ffn_gate_inp.weight"] == "F32" and kinds["blk.0.ffn_down_exps.weight"].startswith("Q")
    assert kl(plain_log_probabilities(model, trained.prompt_format.probe), probe_logits(trained, path)) < 0.03


@needs_llama_cpp
def test_qwen_3_5_keeps_a_combining_mark_with_its_letter(tmp_path, recorder):
    # The one merge joins q and the first byte of an acute accent.
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "qÌ", "<|endoftext|>"]
    tokenizer = Qwen3_5Tokenizer({piece: number for number, piece in enumerate(pieces)}, [("q", "Ì")])
    save_model(tmp_path / "model", tokenizer, "qwen3_5_text", **QWEN_3_5)
    GgufFormat().write(
        untrained(tmp_path / "model", is_chat=False, stop="<|endoftext|>"), tmp_path / "model.gguf", recorder
    )
    with llama_server(tmp_path / "model.gguf") as server:
        ids = server.post("/tokenize", {"content": "q\u0301"})["tokens"]
    assert ids == tokenizer.encode("q\u0301") and len(ids) == 2


@needs_llama_cpp
@pytest.mark.parametrize(
    ("template", "adds_bos"),
    [("gemma4_v5", False), ("gemma4_v10", True), (CHATML, True), (None, True), (None, False)],
    ids=["small", "large", "without BOS", "raw text", "raw text without BOS"],
)
def test_gemma_4_gets_the_tokens_of_transformers(tmp_path, recorder, template, adds_bos):
    tokenizer = gemma4_tokenizer(template if template in (CHATML, None) else trl_template(template), adds_bos)
    _, trained = published(tmp_path, "gemma4 with experts", tokenizer, is_chat=bool(template))
    GgufFormat().write(trained, tmp_path / "model.gguf", recorder)
    with llama_server(tmp_path / "model.gguf") as server:
        for text in TEXTS:
            prompt, expected = text, tokenizer.encode(text)
            if template:
                request = {"messages": [user(text)], "chat_template_kwargs": {"enable_thinking": False}}
                prompt = server.post("/apply-template", request)["prompt"]
                expected = tokenizer.apply_chat_template([user(text)], add_generation_prompt=True)["input_ids"]
            assert server.post("/tokenize", {"content": prompt, "add_special": True})["tokens"] == expected
        # An answer's text keeps the marks of a thought, and not those of a turn.
        for mark, shown in {"<|channel>": "<|channel>", "<|turn>": ""}.items():
            forced = {"prompt": "a", "n_predict": 1, "logit_bias": [[tokenizer.convert_tokens_to_ids(mark), 1000]]}
            assert server.post("/completion", forced)["content"] == shown


@needs_ollama
@pytest.mark.parametrize(
    "name",
    [
        "qwen3 with experts apart",
        "qwen3.5 with experts and a tower",
        "gemma4 with shared layers and a tower",
        "gemma4 with experts",
    ],
)
def test_ollama_computes_the_logits_of_transformers_from_a_conversation(tmp_path, recorder, name):
    model, trained = published(tmp_path, name, system=" Be brief.\n")
    OllamaFormat().preflight_template(trained)
    GgufFormat().write(trained, tmp_path / "model.gguf", recorder)
    OllamaFormat().write(trained, tmp_path / "Modelfile", recorder)
    tokenizer = AutoTokenizer.from_pretrained(trained.prompt_format.tokenizer_folder)
    sent = [user(TEXTS[0]), {"role": "assistant", "content": TEXTS[1]}, user(TEXTS[2])]
    system = {"role": "system", "content": trained.prompt_format.system}
    ids = tokenizer.apply_chat_template([system, *sent], add_generation_prompt=True)["input_ids"]
    if name.startswith("gemma4"):
        # Ollama's sliding window takes in one token more than transformers' and llama.cpp's.
        model.config.get_text_config().sliding_window += 1
    expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).topk(20).values.tolist()
    with private_ollama(tmp_path) as (server, environment):
        subprocess.run(["ollama", "create", "tested"], env=environment, cwd=tmp_path, check=True, capture_output=True)
        options = {"num_predict": 1, "num_ctx": 512, "num_thread": 1}
        request = {"model": "tested", "messages": sent, "stream": False, "options": options, "format": {"const": "a"}}
        answer = server.post("/api/chat", request | {"logprobs": True, "top_logprobs": 20})
    assert answer["prompt_eval_count"] == len(ids)
    got = [each["logprob"] for each in answer["logprobs"][0]["top_logprobs"]]
    assert got == pytest.approx(expected, abs=0.03)


@needs_ollama
@pytest.mark.parametrize("case", ["thinking", "raw text", "large"])
def test_the_check_passes_on_gemma_4_or_an_old_ollama_is_refused(tmp_path, recorder, case):
    tokenizer = gemma4_tokenizer(trl_template("gemma4_v10" if case == "large" else "gemma4_v5"), adds_bos=True)
    _, trained = published(tmp_path, "gemma4 with experts", tokenizer, system="Be brief.", is_chat=case != "raw text")
    if case == "large" and installed_version() < (0, 21):
        with pytest.raises(InputError, match=r"Update Ollama to 0.21.0 or later"):
            OllamaFormat().preflight_template(trained)
        return
    trained = with_format(trained, template_args={"enable_thinking": True} if case == "thinking" else {})
    GgufFormat().write(trained, tmp_path / "model.gguf", recorder)
    OllamaFormat().write(trained, tmp_path / "Modelfile", recorder)
    assert "Ollama loads it" in check_modelfile(trained, tmp_path / "Modelfile", tmp_path / "model.gguf")


def test_a_system_prompt_that_a_modelfile_cannot_hold_is_refused(tmp_path, recorder):
    _, trained = published(tmp_path, "gemma4 with experts", system='End here"""\nPARAMETER temperature 9')
    with pytest.raises(InputError, match=r"cannot hold data.system"):
        OllamaFormat().write(trained, tmp_path / "Modelfile", recorder)


def test_ollama_refuses_gemma_4_with_another_template_before_training(tmp_path):
    _, trained = published(tmp_path, "gemma4 with experts", gemma4_tokenizer(CHATML))
    GgufFormat().preflight_template(trained)
    with pytest.raises(InputError, match=r"every gemma4 model in its own way.*export.formats=\[gguf\]"):
        OllamaFormat().preflight_template(trained)


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"norm_topk_prob": True, "decoder_sparse_step": 2}, "decoder_sparse_step=2"),
        ("qwen3_5_text", {"linear_value_head_dim": 64}, "linear_value_head_dim differ"),
        ("qwen3_5_text", {"attention_bias": True}, "attention_bias=True"),
        (
            "qwen3_5_text",
            {"num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"]},
            "layer_types",
        ),
        ("qwen3_5_moe_text", {"rope_parameters": {**ROPE, "rope_type": "dynamic", "factor": 2.0}}, "its rope is"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "shared KV layers do not follow"),
        ("gemma4_text", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention=all"),
        ("gemma4_text", {"per_layer_config": {5: {"head_dim": 64}}}, "full_attention layers differ"),
        ("qwen3_next", {}, "its family is qwen3_next"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(tmp_path, family, config, cause):
    AutoConfig.for_model(family, **config).save_pretrained(folder := tmp_path / "model")
    qwen_tokenizer(CHATML).save_pretrained(folder)
    save_file({}, folder / "model.safetensors")
    with pytest.raises(InputError, match=f"as GGUF: .*{cause}.*export.converter"):
        GgufFormat().preflight(files_of(folder), ExportSettings(), False)


@needs_llama_cpp
@needs_ollama
def test_a_run_exports_what_its_experts_learned(pipeline):
    published(pipeline.folder / "base", "qwen3.5 with experts apart")
    settings = "model.name=base/model", "train.max_steps=2", "train.lr=0.01", "export.quantization=f16"
    exports = pipeline.run(*settings, "export.formats=[ollama]").record["exports"]
    assert exports["gguf"]["check"]["status"] == exports["ollama"]["check"]["status"] == "passed"
    assert exports["gguf"]["check"]["kl"] < 1e-3 < exports["gguf"]["check"]["kl_to_base"]
