"""objective=dpo, run whole."""

import json
import math
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from ftpipe.backends.torch.backend import TorchBackend
from ftpipe.cli.main import main
from tests.backends.preferences import log_probability
from tests.plain import plain_rows
from tests.support import chat_rows, pair_rows, write_rows
from tests.training.test_resume import adapter_bytes, at_step, crash

HELD_OUT = pair_rows(44)[40:]


@pytest.fixture
def dpo(pipeline):
    write_rows("pairs.jsonl", pair_rows(40))
    write_rows("held_out.jsonl", HELD_OUT)
    usual = {"objective": "dpo", "data.path": "pairs.jsonl", "data.eval_path": "held_out.jsonl", "train.lr": "1e-2"}

    def run(*more):
        return pipeline.run(*(f"{key}={value}" for key, value in (usual | dict(e.split("=") for e in more)).items()))

    return run


@torch.no_grad()
def plain_scores(model, tokenizer):
    sides = [
        plain_rows(tokenizer, [{"question": row["prompt"], "answer": row[side]} for row in HELD_OUT])
        for side in ("chosen", "rejected")
    ]
    return torch.tensor(
        [[log_probability(model, ids, [each != -100 for each in labels]) for ids, labels in side] for side in sides]
    )


def assert_plain_peft_agrees(run, start):
    tokenizer, model = AutoTokenizer.from_pretrained(start), AutoModelForCausalLM.from_pretrained(start)
    reference = plain_scores(model, tokenizer)
    chosen, rejected = 0.1 * (
        plain_scores(PeftModel.from_pretrained(model, run.path / "adapter"), tokenizer) - reference
    )
    margins = chosen - rejected
    assert run.losses[0] == pytest.approx(math.log(2), abs=1e-5)
    assert run.record["eval_loss"] == pytest.approx(
        {"before": math.log(2), "after": -torch.nn.functional.logsigmoid(margins).mean().item()}, abs=1e-4
    )
    expected = {"accuracy": (margins > 0).float().mean().item(), "margin": margins.mean().item()}
    assert run.record["eval_rewards"]["after"] == pytest.approx(expected, abs=1e-4) and expected["margin"] > 0.05


@pytest.mark.shows("objective.name")
def test_it_starts_at_ln_2_and_learns_what_plain_peft_measures(dpo, pipeline, capsys):
    run = dpo("train.eval_every=2")
    assert_plain_peft_agrees(run, pipeline.model)
    assert len(run.record["training"]["fast_paths"]) == 4 and run.record["training"]["shared_tokens"]
    assert run.metrics[-1]["reward_margin"] > 0 and 0 <= run.metrics[1]["eval_reward_accuracy"] <= 1
    assert "Reward accuracy 50% → " in capsys.readouterr().err
    assert main(["eval", str(run.path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tuned"]["loss"] == pytest.approx(run.record["eval_loss"]["after"])


def test_after_a_chain_the_reference_is_the_earlier_runs_result(dpo, pipeline):
    write_rows(pipeline.data, chat_rows(40))
    pipeline.run("train.lr=3e-2", "output=sft", "until=train", "device.fast_paths=false")
    assert_plain_peft_agrees(dpo("model.name=sft", "device.fast_paths=false"), "sft/merged")


def test_a_resumed_run_keeps_its_reference_even_if_the_scores_were_lost(dpo, monkeypatch):
    settings = "train.max_steps=4", "train.save_every=1", "method.dropout=0.1"
    whole = dpo(*settings, "cache=other", "output=whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_step(patch, 3, crash)
        dpo(*settings)
    shutil.rmtree(".ftpipe/score")
    resumed = dpo(*settings)
    assert resumed.record["stages"]["train"]["reason"] == "from step 2"
    assert (resumed.losses, adapter_bytes(resumed.path)) == (whole.losses, adapter_bytes(whole.path))


def test_only_the_bounded_pairs_are_scored_and_only_once(dpo, monkeypatch):
    evaluate, scored = TorchBackend.evaluate, []

    def counting(self, plan, on_pass):
        scored.append(plan.normalizer)
        return evaluate(self, plan, on_pass)

    def pairs_scored_by(*more):
        scored.clear()
        dpo("data.eval_rows=0", "data.eval_path=null", "until=train", "device.fast_paths=false", *more)
        return sum(scored)

    monkeypatch.setattr(TorchBackend, "evaluate", counting)
    assert pairs_scored_by("objective.loss=simpo") == pairs_scored_by("objective.loss=orpo") == 0
    assert pairs_scored_by() == 3 * 4
    assert pairs_scored_by("objective.beta=0.5") == pairs_scored_by("train.lr=1e-3", "method.rank=4") == 0
    assert pairs_scored_by("train.max_steps=5") == 2 * 4


def test_methods_shapes_and_backends_agree(dpo):
    pytest.importorskip("mlx_lm")
    expected = dpo("until=train")
    for number, other in enumerate(["device=mlx", "device.static_shapes=true"]):
        run = dpo(other, "until=train", f"cache=cache-{number}", f"output=run-{number}")
        assert run.losses == pytest.approx(expected.losses, abs=1e-3)
        assert run.record["eval_rewards"]["after"] == pytest.approx(expected.record["eval_rewards"]["after"], abs=1e-3)
    for method in ("qlora", "full"):
        run = dpo(f"method={method}", "train.lr=3e-3", "until=train")
        assert run.losses[0] == pytest.approx(math.log(2), abs=1e-5) and run.record["eval_loss"]["after"] < 0.68


def test_real_pairs_need_only_their_path(pipeline, shared_data):
    run = pipeline.run(
        f"data.path={shared_data / 'dpo_en_demo.json'}", "objective=dpo", "data.eval_rows=0", "train.max_steps=1"
    )
    assert run.losses == pytest.approx([math.log(2)], abs=1e-4)
