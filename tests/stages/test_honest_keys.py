"""What is stored under a key was made from what the key says, and nothing else changes a key."""

import json
import shutil
from pathlib import Path

import pytest

from ftpipe import FtpipeError, InputError
from ftpipe.data.rows import message_formats
from ftpipe.data.tokens import encoder as encoder_module
from ftpipe.inference import loader
from ftpipe.stages import prepare, runner, tokenize, train
from tests.data.labelling import assistant, call, user
from tests.support import CHATML, chat_rows, tiny_model, tiny_tokenizer, write_rows

QUICK = "device.fast_paths=false", "until=train"


def editing_before(monkeypatch, module, name, path):
    """Rewrite a file when that function is called, and return how to undo both."""
    original, function = path.read_bytes(), getattr(module, name)

    def edited(*arguments, **options):
        path.write_bytes(original.replace(b"river", b"RIVER").replace(b"system", b"SYSTEM"))
        return function(*arguments, **options)

    monkeypatch.setattr(module, name, edited)
    return lambda: (monkeypatch.setattr(module, name, function), path.write_bytes(original))


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    ("module", "name", "file", "more"),
    [
        (prepare, "index_source", "data.jsonl", []),
        (runner, "tokenize", "data.jsonl", []),
        (runner, "tokenize", "data.jsonl", ["data.streaming=true"]),
        (encoder_module, "load_tokenizer", "model/chat_template.jinja", ["data.system=S"]),
        (loader, "open_backend", "model/model.safetensors", []),
    ],
)
def test_an_input_that_changes_while_it_is_read_stores_nothing(pipeline, monkeypatch, module, name, file, more):
    shutil.copytree(pipeline.model, "model")
    settings = *QUICK, "model.name=model", *more
    undo = editing_before(monkeypatch, module, name, Path(file))
    with pytest.raises(FtpipeError, match=f"{Path(file).name} changed while it was being read"):
        pipeline.run(*settings)
    undo()
    assert pipeline.run(*settings).losses == pipeline.run(*settings, "cache=new", "output=clean").losses


def test_notes_beside_a_model_and_the_order_of_targets_train_nothing_again(pipeline):
    shutil.copytree(pipeline.model, "model")
    pipeline.run(*QUICK, "model.name=model", "method.targets=[v_proj,q_proj]")
    Path("model/notes.txt").write_text("Mine")
    assert pipeline.run(*QUICK, "model.name=model", "method.targets=[q_proj,v_proj]").executed == []


def test_the_bases_results_are_not_shared_between_fp32_and_bf16_weights(pipeline, capsys):
    for method, evaluations in (("full", 1), ("lora", 1), ("dora", 0)):
        pipeline.run(*QUICK, "device.precision=bf16", "train.max_steps=1", f"method={method}")
        assert capsys.readouterr().err.count("before training") == evaluations


def test_a_continued_run_keeps_its_embedding_rows_and_a_restore_refuses_others(pipeline, capsys, monkeypatch):
    folder, tokenizer = tiny_model(pipeline.folder / "model", vocab_size=400), tiny_tokenizer()
    tokenizer.add_tokens(["<tool_call>"])
    tokenizer.save_pretrained(folder)
    Path("other.jinja").write_text(CHATML + "{# not its own #}")
    plain, calling = assistant("A"), assistant("", tool_calls=[call("f", {"a": 1})])
    write_rows(pipeline.data, [{"messages": [user("Q"), calling if n > 7 else plain]} for n in range(20)])
    common = *QUICK, "model.name=model", "model.chat_template=other.jinja", "train.shuffle=false", "data.eval_rows=0"
    first = pipeline.run(*common, "train.max_steps=2")
    with pytest.raises(InputError, match=r"1 chat token that .* The template is not the model's own"):
        pipeline.run(*common, f"train.continue_from={first.path}")
    usual = [line for line in common if "chat_template" not in line]
    own = pipeline.run(*usual, "train.max_steps=2")
    later = pipeline.run(*usual, f"train.continue_from={own.path}")
    assert later.record["tokens"]["chat_token_ids"] == own.record["tokens"]["chat_token_ids"]
    assert "1 chat token that" in capsys.readouterr().err
    monkeypatch.setattr(train.Continuation, "with_its_token_rows", lambda self, tokens, reporter: tokens)
    with pytest.raises(InputError, match=r"does not fit the model .* is \[2, 32\] there, and \[3, 32\] here"):
        pipeline.run(*common, f"train.continue_from={first.path}", "train.max_steps=4")


def test_evaluation_rows_do_not_decide_which_embedding_rows_train(pipeline):
    write_rows("text.jsonl", [{"text": row["answer"]} for row in chat_rows(20)])
    record = pipeline.run(*QUICK, "data.path=text.jsonl", "data.eval_path=data.jsonl", "data.eval_rows=2").record
    assert record["tokens"]["chat_token_ids"] == []


@pytest.mark.parametrize("is_misread", [False, True])
def test_after_an_upgrade_equal_tokens_keep_their_work_and_others_do_not(pipeline, monkeypatch, capsys, is_misread):
    first = assistant("Bad", **({"loss": False} if is_misread else {}))
    write_rows(pipeline.data, [{"messages": [user(f"Q{n}"), first, user("Again"), assistant("A")]} for n in range(30)])
    with monkeypatch.context() as earlier:
        earlier.setattr(message_formats, "_TRAINED_FLAGS", ("weight",))
        earlier.setattr(prepare, "_DETECTION_VERSION", 1)
        earlier.setattr(tokenize, "VERSION", 1)
        earlier.setattr(train, "package_versions", lambda: {"ftpipe": "0.0.1"})
        old = pipeline.run(*QUICK, "data.check_fields=false")
    new = pipeline.run(*QUICK)
    assert ("came out differently" in capsys.readouterr().err) == is_misread == (new.path != old.path)
    assert new.executed == (["tokenize", "train"] if is_misread else ["tokenize"])
    assert (new.record["versions"] == {"ftpipe": "0.0.1"}) != is_misread
    assert json.loads((old.path / "run.json").read_text())["data"] == old.record["data"]
    if is_misread:
        assert new.record["data"]["labelled"] < old.record["data"]["labelled"]
        with pytest.raises(InputError, match="holds another training run"):
            pipeline.run(*QUICK, "cache=new", f"output={old.path}")
        assert json.loads((old.path / "run.json").read_text())["status"] == "done"
