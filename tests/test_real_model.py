"""The main job, shortened, on the real SmolLM2 and real data, and its result in llama.cpp and Ollama."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import ftpipe
from ftpipe.cli.main import main
from ftpipe.exporters.gguf.check import llama_server
from ftpipe.exporters.ollama.export import private_ollama
from ftpipe.exporters.subprocesses import run_program
from tests.exporters.gguf_support import TEXTS, needs_llama_cpp, needs_ollama
from tests.plain import mean_loss, plain_rows

pytestmark = pytest.mark.xdist_group("real model")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def record(tmp_path_factory, shared_data):
    folder = tmp_path_factory.mktemp("real")
    train, test = (shared_data / f"gsm8k_{split}.jsonl" for split in ("train", "test"))
    settings = "data.eval_rows=2 train.max_steps=3 train.batch_size=1 train.lr=5e-4 device.precision=fp32"
    places = f"data.path={train}", f"data.eval_path={test}", f"cache={folder}/cache", f"output={folder}/run"
    return ftpipe.run([*places, *settings.split()])


@torch.no_grad()
def plain_loss(model, tokenizer, rows):
    return mean_loss(model, plain_rows(tokenizer, rows)).item()


def test_smollm2_learns_gsm8k_and_plain_peft_agrees(record, shared_data):
    assert len(record["training"]["fast_paths"]) == 4
    assert record["training"]["trained_token_rows"] == []
    adapter = f"{record['path']}/adapter"
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    rows = [json.loads(line) for line in (shared_data / "gsm8k_test.jsonl").read_text().splitlines()[:2]]
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    before = plain_loss(base, tokenizer, rows)
    after = plain_loss(PeftModel.from_pretrained(base, adapter), tokenizer, rows)
    assert record["eval_loss"] == pytest.approx({"before": before, "after": after}, rel=1e-4)
    assert after < before - 0.05


@needs_llama_cpp
@needs_ollama
def test_llama_cpp_and_ollama_answer_as_transformers_does(record, workspace):
    run = Path(record["path"])
    assert main(["export", str(run), "export.formats=[ollama]", "export.quantization=f16"]) == 0
    checks = json.loads((run / "run.json").read_text())["exports"]
    assert [checks[name]["check"]["status"] for name in ("gguf", "ollama")] == ["passed", "passed"]
    tokenizer = AutoTokenizer.from_pretrained(run / "adapter")
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), run / "adapter")
    asked = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    answer = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=60, do_sample=False)[0, len(prompt) :]
    assert answer[-1] == tokenizer.eos_token_id
    expected = tokenizer.decode(answer[:-1])

    with llama_server(run / "model.gguf") as server:
        for text in TEXTS:
            assert server.post("/tokenize", {"content": text})["tokens"] == tokenizer.encode(text)
        reply = server.post("/v1/chat/completions", {"messages": asked, "temperature": 0, "max_tokens": 100})
        assert reply["choices"][0]["message"]["content"] == expected
    with private_ollama(workspace) as (server, environment):
        run_program(["ollama", "create", "tuned"], "ollama create", "", env=environment, cwd=run)
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": 100, "num_thread": 1}
        reply = server.post("/api/chat", {"model": "tuned", "messages": asked, "stream": False, "options": options})
    assert (reply["prompt_eval_count"], reply["done_reason"]) == (len(prompt), "stop")
    assert reply["message"]["content"] == expected
