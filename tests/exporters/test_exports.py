import json

import pytest
from peft import AutoPeftModelForCausalLM
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from tests.exporters.measuring import BOTH, HELD_OUT, loss_of
from tests.support import chat_rows, tiny_model, tiny_tokenizer, write_rows


@pytest.mark.slow_variants
@pytest.mark.shows("export.formats")
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma3_text", "qwen3_moe"])
def test_adapter_and_merged_measure_the_reported_loss(trained, tmp_path, architecture):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8} if "moe" in architecture else {}
    base = tiny_model(tmp_path / "base", architecture, **experts)
    run = trained(f"model.name={base}", "export.formats=[adapter,merged]")
    before, after = run.record["eval_loss"].values()
    adapter, merged = run.path / "adapter", run.path / "merged"
    assert after < before - 0.05
    assert loss_of(AutoModelForCausalLM.from_pretrained(base), base) == pytest.approx(before, rel=1e-5)
    assert loss_of(AutoPeftModelForCausalLM.from_pretrained(adapter), adapter) == pytest.approx(after, rel=1e-5)
    assert loss_of(AutoModelForCausalLM.from_pretrained(merged), merged) == pytest.approx(after, rel=1e-5)


@pytest.mark.parametrize("tied", [True, False])
def test_a_full_fine_tune_is_exported_merged(trained, tmp_path, tied):
    run = trained(f"model.name={tiny_model(tmp_path / 'base', tie_word_embeddings=tied)}", "method=full")
    model = AutoModelForCausalLM.from_pretrained(run.path / "merged")
    assert loss_of(model, run.path / "merged") == pytest.approx(run.record["eval_loss"]["after"], rel=1e-5)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


def test_everything_stops_on_the_trained_terminator_and_not_only_on_the_bases_eos(trained, tmp_path):
    base, tokenizer = tiny_model(tmp_path / "base", eos_token_id=0), tiny_tokenizer()
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(base)
    run, terminator = trained(f"model.name={base}", BOTH), tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert AutoConfig.from_pretrained(run.path / "merged").eos_token_id == [terminator, 0]
    for folder in (run.path / "adapter", run.path / "merged"):
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [terminator, 0]
        exported = AutoTokenizer.from_pretrained(folder)
        assert exported.eos_token_id == terminator
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "ok"}]
        assert exported.apply_chat_template(turns, tokenize=False).endswith(f"ok{exported.eos_token}\n")


def base_model_without_chat_tokens(folder, tied):
    alphabet = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tiny_model(folder, vocab_size=len(alphabet), eos_token_id=0, initializer_range=0.3, tie_word_embeddings=tied)
    (folder / "chat_template.jinja").unlink()
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>").save_pretrained(folder)
    return folder


@pytest.mark.slow_variants
@pytest.mark.parametrize("tied", [True, False])
def test_a_base_model_learns_to_stop_and_its_new_rows_travel(trained, pipeline, tmp_path, tied):
    write_rows(pipeline.data, [{**row, "answer": "ok"} for row in chat_rows(40)])
    base = base_model_without_chat_tokens(tmp_path / "base", tied)
    run = trained(
        f"model.name={base}", "model.chat_template=chatml", "train.max_steps=100", "export.formats=[adapter,merged]"
    )
    assert run.record["training"]["trained_token_rows"] == ["<|im_start|>", "<|im_end|>"]
    for name, loader in (("adapter", AutoPeftModelForCausalLM), ("merged", AutoModelForCausalLM)):
        model, tokenizer = loader.from_pretrained(run.path / name), AutoTokenizer.from_pretrained(run.path / name)
        assert loss_of(model, run.path / name) == pytest.approx(run.record["eval_loss"]["after"], rel=1e-4)
        assert tokenizer.eos_token == "<|im_end|>"
        stops = json.loads((run.path / name / "generation_config.json").read_text())["eos_token_id"]
        assert stops[0] == tokenizer.eos_token_id
    asked = [{"role": "user", "content": HELD_OUT[0]["question"]}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "ok<|im_end|>"


def test_untrained_chat_tokens_of_the_models_own_template_are_found(trained, pipeline, tmp_path):
    assert trained().record["training"]["trained_token_rows"] == []
    base = tiny_model(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(base)
    model.model.embed_tokens.weight.data[1] = 0
    model.lm_head.weight.data[2] = model.lm_head.weight.data[200]
    model.save_pretrained(base)
    assert trained(f"model.name={base}").record["training"]["trained_token_rows"] == ["<|im_start|>", "<|im_end|>"]
