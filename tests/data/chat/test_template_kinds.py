"""Templates of unusual kinds, their variables, and the settings that choose what is labelled."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from ftpipe import InputError
from ftpipe.cli.main import main
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.data.dropped_rows import Flag
from ftpipe.data.rows.column_roles import Shape
from ftpipe.data.sources.data_paths import RawRow
from ftpipe.data.tokenizer import ALPACA
from tests.data.labelling import TOOLS, assistant, encode, encoder_for, system, texts, trained, trl_template, user
from tests.support import chat_rows, tiny_model, write_rows

TURNS = [user("Hi"), assistant("Yes."), user("More?"), assistant("No.")]
CUE = "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"


def template(turn="{{ m.content }}<|im_end|>", before="", after=CUE):
    return before + "{% for m in messages %}<|im_start|>{{ m.role }}:" + turn + "{% endfor %}" + after


def encoded(encoder, **row):
    return encoder.encode(RawRow(json.dumps(row).encode(), Shape({"messages": "messages"}, detected=True)))


@pytest.mark.parametrize(
    ("text", "span", "flags"),
    [
        (template("{{ m.content }}{% if m.role == 'user' or not loop.last %}<|im_end|>{% endif %}"), "{}", 0),
        (template("<|open|>{{ m.content }}<|close|><|im_end|>"), "<|open|>{}<|close|>", 0),
        (template(before="{% for t in tools %}{{ t | tojson }}{% endfor %}"), "{}", 0),
        (template(after="<|im_start|>assistant:<think></think>"), "{}", 0),
        (template(after=CUE.replace(":{", ":<think></think>{")), "{}", 0),
        (template(after=CUE.replace(":{", ":<muse>{")), "{}", Flag.OTHER_PROMPT),
    ],
    ids=["closes late", "two closers", "needs tools", "always prompts", "begins the answer", "opens another tag"],
)
def test_labels_run_through_the_end_of_the_turn(text, span, flags):
    encoder = encoder_for(text)
    outcome = encode(encoder, TURNS)
    assert trained(encoder, outcome) == [f"{span.format(answer)}<|im_end|>" for answer in ("Yes.", "No.")]
    assert (outcome.flags, encoder.chat.terminators) == (flags, ["<|im_end|>"])
    assert "Looks up" in texts(encoder, encode(encoder, TURNS, TOOLS))[0]


@pytest.mark.shows("data.template_args")
def test_variables_reach_the_template_and_a_rows_own_win():
    encoder = encoder_for(trl_template("glm4moe"), template_args={"enable_thinking": False})
    usual, own = (encoded(encoder, messages=TURNS[:2], chat_template_kwargs=k) for k in ({}, {"enable_thinking": True}))
    assert "Hi/nothink" in texts(encoder, usual)[0] and trained(encoder, usual) == ["\nYes.<|user|>"]
    assert "/nothink" not in texts(encoder, own)[0] and trained(encoder, own) == ["\n<think></think>\nYes.<|user|>"]
    odd = encoded(encoder, messages=TURNS[:2], chat_template_kwargs={"chat_template": "x", "tone": 1})
    assert texts(encoder, odd) == texts(encoder, usual) and odd.flags == Flag.LOST_VARIABLES


def test_a_typed_variable_keeps_its_type_and_must_be_one_of_the_templates(pipeline):
    data = compose(
        HydraApp(), ["data.template_args.a=False", "data.template_args.b=low", r"data.system=\(x\)"]
    ).config.data
    assert (data.template_args, data.system) == ({"a": False, "b": "low"}, r"\(x\)")
    with pytest.raises(InputError, match=r"template_args\.enable_thinking has no effect"):
        pipeline.run("data.template_args.enable_thinking=false")


def test_documents_reach_a_template_that_shows_them_and_are_reported_otherwise():
    row = {"messages": TURNS, "documents": [{"title": "Yard", "text": "Shed 4."}, "Shed 5."]}
    encoder = encoder_for(template(before="{% for d in documents or [] %}({{ d.text }}){% endfor %}"))
    assert texts(encoder, encoded(encoder, **row))[0].startswith("(Shed 4.)(Shed 5.)<|im_start|>")
    assert encoded(encoder_for(), **row).flags == Flag.LOST_DOCUMENTS


@pytest.mark.shows("data.train_on")
def test_the_last_answer_or_every_token_is_trained():
    last, everything = (encoder_for(template(), train_on=choice) for choice in ("last", "all"))
    assert trained(last, encode(last, TURNS)) == ["No.<|im_end|>"]
    assert trained(everything, encode(everything, TURNS)) == texts(last, encode(last, TURNS))
    assert len(trained(everything, encode(everything.for_evaluation(), TURNS))) == 2
    assert "train_on=all" in encode(everything, [user("Q"), assistant("A", weight=0), *TURNS]).problem
    # Each turn is a sequence of its own here, and the first question is trained once.
    qwen = encoder_for(trl_template("qwen3"), train_on="all")
    assert "".join(trained(qwen, encode(qwen, TURNS))).count("Hi") == 1


def test_the_alpaca_prompt():
    encoder = encoder_for(ALPACA)
    (text,) = texts(encoder, outcome := encode(encoder, TURNS[:2]))
    assert text.startswith("Below is an instruction") and trained(encoder, outcome) == ["Yes.</s>"]
    assert text.endswith("the request.\n\n### Instruction:\nHi\n\n### Response:\nYes.</s>")
    assert texts(encoder, encode(encoder, [system("S"), *TURNS]))[0].startswith("S\n\n### Instruction:")


@pytest.mark.shows("model.special_tokens")
def test_added_tokens_are_learnt_and_exported(pipeline, capsys):
    write_rows(pipeline.data, [{**row, "answer": "<yes> stone"} for row in chat_rows(40)])
    run = pipeline.run(
        "model.special_tokens=['<yes>']", "model.chat_template=alpaca", "train.lr=3e-2", "train.max_steps=20"
    )
    assert "<yes>" in run.record["training"]["trained_token_rows"] and "warning" not in capsys.readouterr().err
    tokenizer, model = (
        kind.from_pretrained(run.path / "adapter") for kind in (AutoTokenizer, AutoPeftModelForCausalLM)
    )
    prompt = tokenizer.apply_chat_template([user(chat_rows(1)[0]["question"])], add_generation_prompt=True)["input_ids"]
    assert [model(torch.tensor([prompt])).logits[0, -1].argmax()] == tokenizer.encode("<yes>")


def test_a_template_in_the_processors_file_is_found(pipeline):
    folder = tiny_model(pipeline.folder / "model")
    (folder / "chat_template.json").write_text(
        json.dumps({"chat_template": (folder / "chat_template.jinja").read_text()})
    )
    (folder / "chat_template.jinja").unlink()
    found, usual = (pipeline.run("until=tokenize", *more).record["data"] for more in ([f"model.name={folder}"], []))
    assert found == usual


def test_a_presets_template_gives_way_to_raw_text(pipeline, capsys):
    (pipeline.folder / "conf/model").mkdir(parents=True)
    (pipeline.folder / "conf/model/base.yaml").write_text(f"name: {pipeline.model}\nchat_template: chatml")
    write_rows(pipeline.data, [{"text": row["answer"]} for row in chat_rows(40)])
    assert main(["-cd", "conf", "model=base", *pipeline.overrides("until=tokenize")[1:]]) == 0
    assert (
        "Dropped model.chat_template=chatml (set by model=base): it does not apply on raw text"
        in capsys.readouterr().err
    )
    assert pipeline.run("until=tokenize").executed == []
