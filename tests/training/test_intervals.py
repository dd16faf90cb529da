"""Shares of the rows and of an epoch, long histories, and Adam's own settings."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ftpipe.pipeline.digests import Digests
from ftpipe.training.checkpoints import OPTIMIZER, WEIGHTS, Checkpoints, TrainingState, damage_to, read_state
from ftpipe.training.step_plan import FAST_PATHS, ExecutionOptions
from tests.plain import mean_loss, plain_rows
from tests.planning import sft_plan
from tests.support import chat_rows

QUICK = "device.fast_paths=false", "until=train"


@pytest.mark.parametrize(("length", "steps"), [("train.epochs=1", [2, 4, 6, 8]), ("train.max_steps=5", [2, 4, 5])])
def test_shares_are_of_all_the_rows_however_many_a_run_reads(pipeline, length, steps):
    shares = "data.eval_rows=0.2", "train.eval_every=0.25", "train.save_every=0.5", "train.keep_checkpoints=9"
    run = pipeline.run(*QUICK, *shares, length)
    assert run.record["data"]["evaluation"]["usable"] == 8
    assert [line["step"] for line in run.metrics if "eval_loss" in line] == steps
    assert sorted(int(path.name[5:]) for path in pipeline.folder.glob(".ftpipe/train/*/step-*")) == [4, steps[-1]]


@pytest.mark.shows("train.adam_beta1", "train.adam_beta2", "train.adam_epsilon")
@pytest.mark.parametrize("device", ["cpu", "mlx"])
def test_adams_settings_give_what_torchs_adamw_gives(pipeline, device):
    pytest.importorskip("mlx_lm" if device == "mlx" else "torch")
    adam = "train.adam_beta1=0.5", "train.adam_beta2=0.7", "train.adam_epsilon=0.01", "train.lr=0.02", "method=full"
    plain = "train.schedule=constant", "train.shuffle=false", "data.eval_rows=0", "train.max_grad_norm=0"
    run = pipeline.run(*QUICK, *adam, *plain, "train.max_steps=4", f"device={device}")
    model, tokenizer = (kind.from_pretrained(pipeline.model) for kind in (AutoModelForCausalLM, AutoTokenizer))
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.02, (0.5, 0.7), 0.01, weight_decay=0), []
    for start in range(0, 16, 4):
        losses.append(mean_loss(model, plain_rows(tokenizer, chat_rows(16)[start : start + 4])))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert run.losses == pytest.approx([loss.item() for loss in losses], abs=1e-3)


def test_a_save_writes_only_the_latest_steps_and_each_checkpoint_is_whole(tmp_path, recorder):
    digests, state = Digests(tmp_path / "memos"), TrainingState(0, 0, ExecutionOptions(1, False, ()), None, [])
    checkpoints, inodes = Checkpoints(tmp_path / "work", 1, digests, recorder), set()
    saver = SimpleNamespace(
        save=lambda folder, _: [(folder / name).touch() for name in (WEIGHTS, OPTIMIZER)], saved=lambda *_: {}
    )
    for state.step in (1000, 1001, 2500, 3000):
        state.history = [{"step": step} for step in range(1, state.step + 1)]
        checkpoints.save(state, saver)
        folder = checkpoints.path(state.step)
        assert read_state(folder) == state and damage_to(folder, digests) is None
        assert len((folder / "metrics.jsonl").read_text().splitlines()) <= 1000
        inodes |= {path.stat().st_ino for path in folder.glob("metrics-*")}
    assert len(inodes) == 2
    assert read_state(Checkpoints(tmp_path / "other", 1, digests, recorder).adopt(folder)) == state


def test_a_conversation_of_500_turns_is_planned_and_still_shares_its_history():
    history = np.arange(500 * 10) % 997
    rows = [np.r_[history[: turn * 10], np.full(10, 1000)] for turn in range(1, 501)]
    plan = sft_plan([(ids, ids == 1000) for ids in rows], ExecutionOptions(2000, False, FAST_PATHS))
    assert plan.labelled_tokens == 5000 and plan.computed_tokens < plan.tokens / 20
