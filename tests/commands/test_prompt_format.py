"""Training, chat, predict and eval give a model the same prompt for the same row."""

import io
import json
import shutil

import pytest
from tokenizers.processors import TemplateProcessing

from ftpipe.backends.torch.backend import TorchBackend
from ftpipe.data.tokens.shards import Shard
from tests.data.labelling import trl_template
from tests.support import tiny_tokenizer, write_rows

QUESTION = "What is item 3?"
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture
def asked(monkeypatch):
    """The ids of every prompt that reaches the backend."""
    seen, usual = [], TorchBackend.generate

    def generate(backend, prompts, *rest):
        seen.extend(list(each.ids) for each in prompts)
        return usual(backend, prompts, *rest)

    monkeypatch.setattr(TorchBackend, "generate", generate)
    return seen


def with_tokenizer(pipeline, tokenizer):
    tokenizer.save_pretrained(shutil.copytree(pipeline.model, pipeline.folder / "model"))
    return "model.name=model"


def trained_row(pipeline):
    (path,) = {each.read_bytes(): each for each in pipeline.folder.glob(".ftpipe/shards/*/*.safetensors")}.values()
    return Shard.open(path).sequences(0)[0]


def prompts_of_the_commands(say, monkeypatch, asked, question):
    write_rows("questions.jsonl", [{"prompt": question}])
    monkeypatch.setattr("sys.stdin", io.StringIO(question))
    # Their limits differ, so that none finds another's answer in the cache.
    commands = {
        "chat": "chat run --max-new-tokens=1",
        "predict": "predict run data.path=questions.jsonl --out out.jsonl --max-new-tokens=2",
        "eval": "eval run data.path=one.jsonl data.split=train --score exact eval.max_new_tokens=3",
    }
    found = {}
    for name, command in commands.items():
        asked.clear()
        status, _, said = say(command)
        assert status == 0, said
        found[name] = asked[-1]
    return found


@pytest.mark.parametrize(
    ("template", "variables"), [(None, {}), ("qwen3", {}), ("qwen3", {"enable_thinking": False})], ids=str
)
def test_a_conversation_is_prompted_as_it_was_trained(pipeline, say, monkeypatch, asked, template, variables):
    tokenizer = tiny_tokenizer()
    if template:
        tokenizer.chat_template = trl_template(template)
    history = [SYSTEM, {"role": "user", "content": QUESTION}]
    thinks = template and not variables
    answer = {"role": "assistant", "content": "A stone.", **({"reasoning_content": "It is grey."} if thinks else {})}
    write_rows("one.jsonl", [{"messages": [*history, answer]}])
    settings = [f"+data.template_args.{name}={json.dumps(value)}" for name, value in variables.items()]
    pipeline.run(with_tokenizer(pipeline, tokenizer), "data.path=one.jsonl", "output=run", *settings)
    expected = tokenizer.apply_chat_template(history, add_generation_prompt=True, **variables)["input_ids"]
    trained = trained_row(pipeline)
    assert trained.ids[: trained.prompt_length].tolist() == expected
    found = prompts_of_the_commands(say, monkeypatch, asked, QUESTION)
    assert found == dict.fromkeys(found, expected)


def test_raw_text_gets_its_bos_and_no_eos_from_a_tokenizer_that_adds_both(pipeline, say, monkeypatch, asked):
    tokenizer = tiny_tokenizer()
    specials = [("<|endoftext|>", 0), ("<|im_end|>", 2)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|endoftext|> $A <|im_end|>", None, specials)
    write_rows("one.jsonl", [{"text": f"{QUESTION} {QUESTION}"}])
    pipeline.run(with_tokenizer(pipeline, tokenizer), "data.path=one.jsonl", "output=run")
    trained = trained_row(pipeline).ids.tolist()
    # eval asks for the second half of a short text.
    expected = trained[: len(trained) // 2]
    assert (trained[0], trained[-1], tokenizer.encode(QUESTION)[-1]) == (0, 2, 2)
    found = prompts_of_the_commands(say, monkeypatch, asked, tokenizer.decode(expected[1:]))
    assert found == dict.fromkeys(found, expected)
