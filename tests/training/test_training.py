"""Whole runs on a tiny model, against a loop written with plain transformers, peft and torch."""

import json
import math

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from ftpipe import FtpipeError, InputError
from ftpipe.backends.torch.forward_backward import LossModel
from tests.plain import mean_loss, plain_rows
from tests.support import chat_rows, tiny_model, write_rows

IN_ORDER = "train.shuffle=false", "data.eval_rows=0"


def adapter_of(run):
    return load_file(run.path / "adapter" / "adapter_model.safetensors")


@pytest.mark.shows("train.lr", "train.batch_size", "train.max_steps", "train.weight_decay", "train.max_grad_norm")
@pytest.mark.shows("method.name", "objective.name", "engine.name")
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.usefixtures("warm_cache")
def test_a_run_equals_a_plain_adamw_loop(pipeline, method):
    settings = f"method={method}", "objective=sft", "engine=single", "train.batch_size=5", *IN_ORDER
    optimizing = "train.lr=3e-3", "train.weight_decay=0.5", "train.max_grad_norm=0.3", "train.schedule=constant"
    run = pipeline.run(*settings, *optimizing, "train.max_steps=6", "device.max_tokens=70")
    model = AutoModelForCausalLM.from_pretrained(pipeline.model)
    if method == "lora":
        untouched = pipeline.run(*settings, "train.lr=1e-30", "train.max_steps=1")
        model = PeftModel.from_pretrained(model, untouched.path / "adapter", is_trainable=True)
    trainable = [each for each in model.parameters() if each.requires_grad]
    groups = [{"params": [each for each in trainable if each.dim() == size]} for size in (2, 1)]
    optimizer = torch.optim.AdamW([{**groups[0], "weight_decay": 0.5}, {**groups[1], "weight_decay": 0}], lr=3e-3)
    rows = plain_rows(AutoTokenizer.from_pretrained(pipeline.model), chat_rows(30))
    assert [line["step"] for line in run.metrics] == [1, 2, 3, 4, 5, 6]
    for number, line in enumerate(run.metrics):
        batch = rows[5 * number : 5 * number + 5]
        loss = mean_loss(model, batch)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trainable, 0.3)
        optimizer.step()
        optimizer.zero_grad()
        assert norm > 0.3
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=2e-5)
        assert line["tokens"] == sum(len(ids) for ids, _ in batch)


@pytest.mark.shows("device.max_tokens", "device.fast_paths", "device.gradient_checkpointing")
def test_memory_settings_change_the_passes_and_not_the_result(pipeline, monkeypatch):
    passes, forward = [], LossModel.loss_of

    def watched(self, current, *rest):
        passes.append((current.tokens, self.model.is_gradient_checkpointing, self.model.config._attn_implementation))
        return forward(self, current, *rest)

    monkeypatch.setattr(LossModel, "loss_of", watched)
    seen = {}
    for number, setting in enumerate(
        ["max_tokens=null", "max_tokens=60", "gradient_checkpointing=true", "fast_paths=false"]
    ):
        run = pipeline.run(f"device.{setting}", f"cache=c{number}", f"output=o{number}", "train.lr=1e-2", *IN_ORDER)
        seen[setting] = run, passes[-3:]
    usual, usual_passes = seen["max_tokens=null"]
    assert all(tokens > 60 and rest == [False, "ftpipe_packed"] for tokens, *rest in usual_passes)
    assert all(tokens <= 60 for tokens, *_ in seen["max_tokens=60"][1])
    assert all(checkpointing for _, checkpointing, _ in seen["gradient_checkpointing=true"][1])
    assert all(attention == "sdpa" for *_, attention in seen["fast_paths=false"][1])
    for run, _ in seen.values():
        assert run.record["train_key"] == usual.record["train_key"]
        assert run.losses == pytest.approx(usual.losses, rel=1e-5)


@pytest.mark.shows("device.compile")
@pytest.mark.slow
def test_compile_compiles_and_changes_nothing(pipeline):
    from torch._dynamo.utils import counters

    plain = pipeline.run("data.eval_rows=0")
    before = counters["stats"]["unique_graphs"]
    compiled = pipeline.run("data.eval_rows=0", "device.compile=true", "cache=other", "output=second")
    assert counters["stats"]["unique_graphs"] > before
    assert compiled.record["training"]["fast_paths"] == plain.record["training"]["fast_paths"]
    assert compiled.losses == pytest.approx(plain.losses, rel=1e-5)


@pytest.mark.shows("train.schedule", "train.min_lr", "train.warmup_steps", "train.warmup_ratio", "train.decay_ratio")
@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ("schedule=constant", [4, 4, 4, 4, 4, 4]),
        ("schedule=constant warmup_ratio=0.5", [4 / 3, 8 / 3, 4, 4, 4, 4]),
        ("schedule=linear warmup_steps=2", [2, 4, 4, 3, 2, 1]),
        ("schedule=cosine warmup_steps=3 min_lr=2e-4", [4 / 3, 8 / 3, 4, 4, 3.5, 2.5]),
        ("schedule=wsd warmup_steps=0 decay_ratio=0.5", [4, 4, 4, 3, 2, 1]),
    ],
)
@pytest.mark.usefixtures("warm_cache")
def test_schedules(pipeline, settings, rates):
    run = pipeline.run("train.lr=4e-4", "train.max_steps=6", *(f"train.{each}" for each in settings.split()))
    assert [line["lr"] * 1e4 for line in run.metrics] == pytest.approx(rates)


@pytest.mark.shows("train.epochs")
def test_each_epoch_reads_every_row_once_in_a_new_order(pipeline):
    write_rows(pipeline.data, chat_rows(7))
    run = pipeline.run("train.epochs=3", "train.batch_size=1", "train.lr=1e-30")
    epochs = [[round(loss, 4) for loss in run.losses[start : start + 7]] for start in (0, 7, 14)]
    assert len(run.losses) == 21
    assert len(set(epochs[0])) == 7
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(epochs[2])
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert len(pipeline.run("train.epochs=1.5", "train.batch_size=4").losses) == 3


@pytest.mark.shows("train.eval_every")
@pytest.mark.usefixtures("warm_cache")
def test_evaluation_before_during_and_after(pipeline):
    common = "train.schedule=constant", "train.lr=1e-2", "train.batch_size=12"
    run = pipeline.run(*common, "train.max_steps=5", "train.eval_every=2")
    measured = {line["step"]: line["eval_loss"] for line in run.metrics if "eval_loss" in line}
    assert list(measured) == [2, 4, 5]
    assert measured[5] == run.record["eval_loss"]["after"] < run.record["eval_loss"]["before"]
    assert measured[2] == pipeline.run(*common, "train.max_steps=2").record["eval_loss"]["after"]
    by_epoch = pipeline.run(*common, "train.max_steps=7", "train.eval_every=epoch")
    assert [line["step"] for line in by_epoch.metrics if "eval_loss" in line] == [3, 6, 7]


@pytest.mark.shows("train.show_answers")
def test_answers_are_the_base_and_the_tuned_models_own(pipeline):
    write_rows(pipeline.data, [{**row, "answer": "stone"} for row in chat_rows(40)])
    run = pipeline.run("train.show_answers=2", "method=full", "train.lr=1e-2", "train.max_steps=25")
    assert len(run.record["answers"]) == 2
    for sample in run.record["answers"]:
        assert sample["prompt"] in [row["question"] for row in chat_rows(40)]
        assert sample["before"] != sample["after"] == "stone"


@pytest.mark.shows("method.rank", "method.alpha", "method.targets", "method.dropout")
@pytest.mark.usefixtures("warm_cache")
def test_adapter_settings(pipeline):
    usual = pipeline.run()
    assert len(adapter_of(usual)) == 2 * 7 * 2
    narrow = pipeline.run("method.rank=3", "method.targets=[q_proj,mlp.up_proj]")
    assert {name.split(".")[-3] for name in adapter_of(narrow)} == {"q_proj", "up_proj"}
    assert {min(each.shape) for each in adapter_of(narrow).values()} == {3}
    doubled = pipeline.run("method.alpha=64")
    assert doubled.metrics[0]["grad_norm"] == pytest.approx(2 * usual.metrics[0]["grad_norm"], rel=1e-5)
    dropped = pipeline.run("method.dropout=0.5")
    assert dropped.metrics[0]["grad_norm"] != pytest.approx(usual.metrics[0]["grad_norm"], rel=1e-2)
    assert json.loads((dropped.path / "adapter" / "adapter_config.json").read_text())["lora_dropout"] == 0.5
    with pytest.raises(InputError, match=r"q_prj.*Did you mean q_proj"):
        pipeline.run("method.targets=[q_prj]")


@pytest.mark.shows("method.double_quant", "device.precision", "device.kind", "device.threads")
def test_the_banner_reports_what_was_loaded(pipeline, capsys):
    def banner(*settings):
        run = pipeline.run(*settings)
        return run, capsys.readouterr().err

    run, text = banner("method=qlora")
    assert "nf4, double quantization weights" in text
    assert "cpu (1 thread), fp32 arithmetic" in text
    assert f"trainable {sum(each.numel() for each in adapter_of(run).values()):,} of" in text
    single, text = banner("method=qlora", "method.double_quant=false", "device.threads=2")
    assert "nf4 weights" in text
    assert "(2 threads)" in text
    assert single.losses != run.losses
    run, text = banner("device.precision=bf16")
    assert "bf16 weights" in text
    assert "bf16 arithmetic" in text
    stored = [*adapter_of(run).values(), *load_file(run.path / "checkpoint" / "optimizer.safetensors").values()]
    assert {each.dtype for each in stored} == {torch.float32}


def test_max_length_reaches_the_batches(pipeline):
    write_rows(pipeline.data, [{"question": f"Item {row}?", "answer": "river " * 500} for row in range(12)])
    run = pipeline.run("data.max_length=384", "data.overflow=truncate")
    assert [line["tokens"] for line in run.metrics] == [4 * 384] * 3


def test_a_hybrid_says_that_it_does_without_prefix_sharing(pipeline, tmp_path, capsys):
    model = tiny_model(tmp_path / "jamba", "jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=1)
    run = pipeline.run(f"model.name={model}", "train.max_steps=1")
    said = "".join(capsys.readouterr())
    assert "trains without prefix sharing: its state-space" in said and "plain path" not in said
    assert run.record["training"]["fast_paths"] == ["packing", "chunked loss", "fused layers"]
    assert math.isfinite(run.losses[0])


def test_the_self_checks_verdict_is_cached(pipeline, monkeypatch):
    pipeline.run()
    monkeypatch.setattr("ftpipe.backends.torch.self_check.check_fast_paths", lambda *_: pytest.fail("checked again"))
    assert pipeline.run("train.lr=1e-3").executed == ["train", "export"]


def limit_memory(monkeypatch, tokens, unless_checkpointing=False):
    """Fails as the allocator really does, and only after earlier passes of the step have added their gradients."""
    forward = LossModel.loss_of

    def limited(self, current, *rest):
        loss = forward(self, current, *rest)
        if current.tokens > tokens and not (unless_checkpointing and self.model.is_gradient_checkpointing):
            if loss.requires_grad:
                loss.backward()
            torch.empty(1 << 60, dtype=torch.uint8)
        return loss

    monkeypatch.setattr(LossModel, "loss_of", limited)


def test_out_of_memory_halves_the_budget_and_retries_the_step(pipeline, monkeypatch, capsys):
    roomy = pipeline.run("train.batch_size=12", "train.lr=1e-2", "data.eval_rows=0")
    limit_memory(monkeypatch, 100)
    tight = pipeline.run("train.batch_size=12", "train.lr=1e-2", "data.eval_rows=0", "cache=other", "output=second")
    assert capsys.readouterr().err.count("Out of memory. Trying again with device.max_tokens=") >= 2
    assert tight.record["training"]["max_tokens"] <= 100
    for name in ("loss", "grad_norm"):
        assert [line[name] for line in tight.metrics] == pytest.approx([line[name] for line in roomy.metrics], rel=1e-5)


def test_a_row_that_does_not_fit_gets_checkpointing_or_advice(pipeline, monkeypatch):
    limit_memory(monkeypatch, 10, unless_checkpointing=True)
    with pytest.raises(FtpipeError, match=r"single row of \d+ tokens.*gradient_checkpointing=true.*data.max_length"):
        pipeline.run("device.gradient_checkpointing=false", "device.fast_paths=false")
    assert pipeline.run("device.fast_paths=false").record["training"]["gradient_checkpointing"] is True


def test_little_free_memory_lowers_the_budget_and_turns_checkpointing_on(pipeline, monkeypatch):
    roomy = pipeline.run().record["training"]
    monkeypatch.setattr("ftpipe.backends.torch.devices.cpu.free_main_memory", lambda: (1 << 27) + 300_000)
    tight = pipeline.run("cache=other", "output=second").record["training"]
    assert (roomy["gradient_checkpointing"], tight["gradient_checkpointing"]) == (False, True)
    assert tight["max_tokens"] < roomy["max_tokens"]


def test_a_crash_in_the_self_check_is_not_remembered(pipeline, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr("ftpipe.backends.torch.loss.ChunkedHead.loss", lambda *_: 1 / 0)
        assert "chunked loss" not in pipeline.run().record["training"]["fast_paths"]
    assert "in place of chunked loss: it failed on a probe: division by zero" in capsys.readouterr().err
    assert "chunked loss" in pipeline.run("train.lr=1e-3").record["training"]["fast_paths"]
