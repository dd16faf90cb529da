"""objective=grpo, run whole."""

import json
import re
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import get_peft_model

import ftpipe
from ftpipe.backends.torch.backend import TorchBackend
from ftpipe.cli.main import main
from ftpipe.data.sequences import TokenSequence
from ftpipe.objectives.settings import ObjectiveSettings
from ftpipe.pipeline.errors import InputError
from ftpipe.training.micro_batch_planner import plan_step
from ftpipe.training.objective import Example, largest_step
from ftpipe.training.step_plan import FAST_PATHS, ExecutionOptions
from tests.families import family_model
from tests.objectives.watching import put_weights, trl_parts
from tests.support import chat_rows, write_rows
from tests.training.test_resume import adapter_bytes, at_step, wait_for_step

NO_KL = "objective.beta="


def reward(workspace, body):
    (workspace / "own.py").write_text(
        f"calls = []\n\n\ndef own(completions, **columns):\n    calls.append(1)\n    {body}\n"
    )
    return "objective.rewards=[own.py:own]"


@pytest.mark.slow
def test_it_raises_the_held_out_reward_and_the_best_step_and_a_sweep_go_by_that(train, workspace, capsys):
    letters = reward(workspace, "return [each.count('e') for each in completions]")
    settings = (
        letters,
        NO_KL,
        "objective.samples=8",
        "objective.temperature=1",
        "train.max_steps=31",
        "train.eval_every=10",
        "train.result=best",
    )
    best, idle = ftpipe.sweep([*train.overrides("grpo", *settings, "train.lr="), "train.lr=1e-9,1e-2", "output=all"])
    assert (best["swept"], idle["swept"]) == ({"train.lr": 1e-2}, {"train.lr": 1e-9})
    before, after = (best["eval_rewards"][when]["reward"] for when in ("before", "after"))
    lines = list(map(json.loads, (workspace / best["path"] / "metrics.jsonl").read_text().splitlines()))
    assert after >= 3.5 > before + 1 and after == max(line.get("eval_reward", 0) for line in lines)
    assert best["eval_loss"] == {"before": None, "after": None}
    assert [line["step"] for line in lines if "shown" in line] == [1, 11, 21, 31]
    # Four held-out rows cannot rule out chance, so the trials are tied.
    assert main(["runs", "all"]) == 0 and re.search(r"held-out reward.*\n1= +[34]\.\d+ +0\.01", capsys.readouterr().out)
    assert f"Held-out reward: {before:.4f} before" in (workspace / best["path"] / "adapter/README.md").read_text()


def test_the_sampler_has_the_weights_being_trained_and_frozen_ones_never_change(train, seen, monkeypatch, model_folder):
    frozen = []

    def note(backend):
        frozen.append([each.clone() for each in backend.model.parameters() if not each.requires_grad])

    at_step(monkeypatch, 1, note)
    at_step(monkeypatch, 3, note)
    train("grpo", "device.precision=bf16", "train.lr=5e-2", "train.schedule=constant", "until=train")
    assert all(map(torch.equal, *frozen)) and frozen[0][0].dtype == torch.bfloat16
    parts, _ = trl_parts(model_folder, "lora")
    model = get_peft_model(parts["model"], parts["peft_config"])

    @torch.no_grad()
    def error(weights, prompts, completions):
        put_weights(model, weights)
        gaps = []
        for prompt, (tokens, log_probs) in zip(prompts, completions, strict=True):
            logits = model(input_ids=torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1] / 0.8
            gaps.append(logits.log_softmax(-1)[range(len(tokens)), tokens] - torch.tensor(log_probs))
        return torch.cat(gaps).abs().mean()

    for step in (1, 2):
        assert error(seen.weights[step], *seen.samples[step]) < 0.02
        assert error(seen.weights[step - 1], *seen.samples[step]) > 0.1


def test_equal_groups_are_not_computed_and_it_says_so_when_nearly_all_are(train, workspace, seen, capsys):
    named = reward(workspace, "return [len(c) * (len(calls) == 1 and at < 3) for at, c in enumerate(completions)]")
    run = train("grpo", named, NO_KL, "train.max_steps=5", "data.eval_rows=0", "train.schedule=constant")
    assert [line["equal_groups"] for line in run.metrics] == [0.75, 1, 1, 1, 1]
    prompts, completions = seen.samples[0]
    assert seen.plans[0].computed_tokens <= len(prompts[0]) + sum(len(each.tokens) for each in completions[:3])
    assert [plan.computed_tokens for plan in seen.plans[1:]] == [0] * 4
    assert [line["grad_norm"] for line in run.metrics[1:]] == [0] * 4
    # As in TRL, a step without a gradient still has the optimizer's momentum.
    assert any(not torch.equal(each, seen.weights[2][name]) for name, each in seen.weights[1].items())
    assert capsys.readouterr().err.count("In 95% of the latest groups all completions got the same reward") == 1


@pytest.mark.parametrize(("ranks", "budget"), [(1, 10_000), (1, 410), (3, 410)])
def test_a_prompt_is_computed_once_for_its_group_whatever_the_budget_and_the_ranks(ranks, budget):
    random, objective = np.random.default_rng(0), ObjectiveSettings("grpo", max_new_tokens=40).build()
    rows = [Example([TokenSequence(random.integers(9, 999, 200), np.zeros(200, bool))]) for _ in range(4)]
    execution = replace(ExecutionOptions(budget, False, FAST_PATHS), ranks=ranks)
    plan = plan_step(largest_step(objective, rows), objective, execution)
    assert plan.computed_tokens <= 4 * (200 + 8 * 40) and plan.peak_tokens <= budget


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    ("failing", "message"),
    [
        ("1 / 0", r"own.py:own failed in .*own.py, line 6, with ZeroDivisionError"),
        ("[1.0]", r"own.py:own returned 1 values for 12 completions \(.*own.py, line 4\)"),
        ("['good'] * len(completions)", r"returned 'good' \(.*own.py, line 4\)"),
    ],
)
def test_a_failing_reward_stops_with_its_place_and_the_checkpoint_goes_on(train, workspace, failing, message):
    body = (
        f"return {failing} if len(calls) == 3 and not __import__('os').path.exists('ok') else [*map(len, completions)]"
    )
    settings = reward(workspace, body), "data.eval_rows=0"
    with pytest.raises(InputError, match=rf"(?s){message}.*in step 3. The checkpoint of step 2 is saved"):
        train("grpo", *settings)
    (workspace / "ok").touch()
    run = train("grpo", *settings)
    assert run.record["stages"]["train"]["reason"] == "from step 2"
    assert adapter_bytes(run.path) == adapter_bytes(train("grpo", *settings, "cache=other", "output=whole").path)


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(train, pipeline):
    settings = "train.max_steps=10", "train.save_every=1", "data.eval_rows=0"
    with pipeline.start(*train.overrides("grpo", *settings, "output=killed")) as process:
        wait_for_step(process, pipeline.folder / "killed/metrics.jsonl", 3)
        process.send_signal(signal.SIGKILL)
    run = train("grpo", *settings, "output=killed")
    assert run.record["stages"]["train"]["status"] == "resumed"
    assert adapter_bytes(run.path) == adapter_bytes(train("grpo", *settings, "cache=other", "output=whole").path)


def test_a_functions_source_is_in_the_key_and_no_recipe_or_run_folder_can_name_it(train, workspace, capsys):
    first = train("grpo", "output=mine", "train.max_steps=1")
    (workspace / "moved.py").write_text(source := (workspace / "rewards.py").read_text())
    moved = "objective.rewards=[moved.py:spaces]", "train.max_steps=1"
    assert train("grpo", *moved).record["train_key"] == first.record["train_key"]
    (workspace / "moved.py").write_text(source.replace("' '", "'e'"))
    assert train("grpo", *moved).record["stages"]["train"]["reason"] == "the rewards changed"
    (workspace / "theirs.yaml").write_text("objective:\n  name: grpo\n  rewards: [number, moved.py:spaces]\n")
    with pytest.raises(InputError, match="cannot be set by a recipe"):
        train.pipeline.run("+recipe=./theirs.yaml")
    (workspace / "rewards.py").write_text("raise SystemExit('it was run')")
    capsys.readouterr()
    assert main(["eval", "mine"]) == 0 and "cannot name code" in capsys.readouterr().err
    assert main(["continue", "mine", "train.max_steps=2"]) == 2 and "rewards.py:spaces" in capsys.readouterr().err
    assert (
        main(["share", "mine"]) == 0 and """add 'objective.rewards=["rewards.py:spaces"]'""" in capsys.readouterr().out
    )
    with pytest.raises(InputError, match="cannot be a function"):
        ftpipe.run({"objective": "grpo", "objective.rewards": ["length", len]})
    assert len(ftpipe.load("mine").predict(["Hello"], max_new_tokens=2)) == 1


@pytest.mark.shows("objective.answer_regex", "objective.format_regex", "objective.target_tokens")
def test_the_built_in_rewards_are_weighted_and_a_row_without_an_answer_gets_none_of_those_that_compare(train, seen):
    from transformers import AutoTokenizer

    rows = [{**row, "answer": "e" if at % 2 else ""} for at, row in enumerate(chat_rows(4))]
    own = "rewards=[regex,format,length]", "reward_weights=[1,2,4]", "answer_regex='([a-z])'", "format_regex='.* .*'"
    own += "target_tokens=20", "max_new_tokens=100", "samples=16"
    settings = (
        "train.max_steps=1",
        "train.shuffle=false",
        "data.eval_rows=0",
        f"data.path={write_rows('r.jsonl', rows)}",
    )
    (line,) = train("grpo", *settings, "until=train", NO_KL, *(f"objective.{each}" for each in own)).metrics
    written = [each.tokens for each in seen.samples[0][1]]
    texts = AutoTokenizer.from_pretrained(train.pipeline.model).batch_decode(
        [w[: -1 if w[-1] == 2 else None] for w in written]
    )
    last_letters = [re.findall("[a-z]", text)[-1:] == ["e"] for at, text in enumerate(texts) if at // 16 % 2]
    formed = np.mean([" " in text.strip() and tokens[-1] == 2 for text, tokens in zip(texts, written, strict=True)])
    length = np.mean([min(20 - len(each), 0) / 80 for each in written])
    expected = {"rewards/regex": np.mean(last_letters), "rewards/format": formed, "rewards/length": length}
    assert {name: line[name] for name in expected} == pytest.approx(expected) and all(expected.values())
    assert line["reward"] == pytest.approx(sum(last_letters) / 64 + 2 * formed + 4 * length)


def test_a_function_gets_what_trl_gives_it_and_what_it_skips_is_counted(train, workspace, capsys):
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    messages = [*history, {"role": "user", "content": "<b>2 + 2?</b>"}]
    rows = [{"messages": [*messages, {"role": "assistant", "content": "4"}], "Score": n, "tests": [n]} for n in (0, 1)]
    (workspace / "own.py").write_text(
        "import json, pathlib\n\nasync def own(prompts, completions, reference, Score, **rest):\n"
        "    given = prompts[0], completions[0][0]['role'], reference, Score, rest['tests']\n"
        "    pathlib.Path('given.json').write_text(json.dumps(given))\n"
        "    return [None, 1, 2, 0, 0, 0]\n"
    )
    settings = "train.max_steps=1", "train.batch_size=2", "train.shuffle=false", "data.eval_rows=0"
    run = train("grpo", "objective.rewards=[own.py:own]", f"data.path={write_rows('chats.jsonl', rows)}", *settings)
    expected = [messages, "assistant", ["4"] * 6, [0, 0, 0, 1, 1, 1], [[0]] * 3 + [[1]] * 3]
    assert json.loads((workspace / "given.json").read_text()) == expected
    assert (run.metrics[0]["reward"], run.metrics[0]["unrewarded"]) == pytest.approx((0.6, 1 / 6))
    said = capsys.readouterr().err
    assert "No reward applied to 16.7%" in said and "also for reward functions: score, tests" in said
    assert "&lt;b&gt;2 + 2?" in (page := (run.path / "report.html").read_text()) and "<b>2 + 2" not in page


def test_running_out_of_memory_in_the_update_does_not_sample_again(train, seen, monkeypatch):
    whole, run_plan, failures = train("grpo", "cache=other", "output=whole"), TorchBackend._run, [MemoryError()]

    def failing_once(self, plan, *rest, training):
        def fail():
            raise failures.pop()

        return self._catching_oom(fail) if training and failures else run_plan(self, plan, *rest, training=training)

    monkeypatch.setattr(TorchBackend, "_run", failing_once)
    run = train("grpo")
    assert not failures and len(seen.samples) == 6 and run.losses == pytest.approx(whole.losses, abs=1e-5)


def test_numbers_that_a_table_makes_text_of_are_named(train, workspace, capsys):
    (workspace / "rows.csv").write_text("prompt,target,strict,city\nHi,7,FALSE,Lima\nHo,8,TRUE,Quito\n")
    train("grpo", "data.path=rows.csv", "train.max_steps=1", "until=train")
    assert "as text, also those of target ('8'), strict ('TRUE'). Convert" in capsys.readouterr().err.replace(
        "7", "8"
    ).replace("FALSE", "TRUE")


@pytest.mark.slow
def test_a_sweep_that_changes_the_rewards_scale_says_so_first(train, capsys):
    def said(swept):
        ftpipe.sweep([*train.overrides("grpo", "train.max_steps=1", "until=train", "objective.samples="), swept])
        return capsys.readouterr().err

    assert said("objective.reward_weights=[1],[10]").startswith(
        "warning: The trials differ in objective.reward_weights,"
    )
    assert "The trials differ" not in said("objective.samples=2,3")


def test_a_step_of_equal_groups_only_passes_on_experts_with_a_router_loss(train, workspace):
    settings = f"model.name={family_model(workspace / 'moe', 'qwen3_moe')}", "train.router_loss=0.1", "until=train"
    run = train("grpo", reward(workspace, "return [1] * len(completions)"), NO_KL, "train.max_steps=1", *settings)
    assert (run.losses, run.metrics[0]["grad_norm"]) == ([0], 0)
