"""GRPO, KTO and distillation on the card learn what the CPU learns."""

from itertools import product

import pytest

from ftpipe.training.checkpoints import read_state
from tests.cards.cases.test_training import SETTINGS_OF, assert_learns_the_same
from tests.support import objective_settings, write_rows

NAMES = ["grpo", "kto", "distill", "on-policy"]


def of_the_ordinary_run(*cases):
    return [
        pytest.param(*case, marks=[] if case in (("grpo", "lora"), ("distill", "full")) else [pytest.mark.thorough])
        for case in cases
    ]


@pytest.mark.parametrize(("name", "method"), of_the_ordinary_run(*product(NAMES, ["lora", "full"])))
def test_an_objective_in_fp32_where_a_seed_draws_the_cpus_samples(runs, workspace, name, method):
    settings = *objective_settings(workspace)[name], f"method={method}", "train.max_steps=2", "train.lr=1e-3"
    run, on_cpu = runs.on_card(*settings, "device.precision=fp32", "until=train"), runs.on_cpu(*settings)
    assert_learns_the_same(run, on_cpu)
    assert [line.get("reward") for line in run.metrics] == [line.get("reward") for line in on_cpu.metrics]


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "method"), list(product(NAMES, ["lora", "qlora"])))
def test_an_objective_in_the_cards_precision(runs, card, workspace, name, method):
    settings = *objective_settings(workspace)[name], f"method={method}", "train.lr=1e-3"
    run = runs.on_card(*settings, f"device.precision={card.precision}", *SETTINGS_OF[card.precision])
    if name in ("kto", "distill"):
        assert_learns_the_same(run, runs.on_cpu(*settings))
    elif name == "grpo":
        # The sampler and the reference have the same weights in the first step, and the sampler has moved by the last.
        assert run.metrics[0]["kl"] < 2e-3 and run.metrics[0]["kl"] < run.metrics[-1]["kl"]
    else:
        assert run.record["eval_loss"] == pytest.approx(runs.on_cpu(*settings).record["eval_loss"], rel=0.5)


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "engine"), list(product(["grpo", "on-policy"], ["ddp", "fsdp"])))
def test_a_second_set_of_weights_under_an_engine(runs, workspace, name, engine):
    settings = *objective_settings(workspace)[name], "train.max_steps=2", "train.lr=1e-3"
    run = runs.on_card(*settings, "device.precision=fp32", f"engine={engine}", "engine.processes_per_node=1")
    assert_learns_the_same(run, runs.on_cpu(*settings))


@pytest.mark.needs("cuda", "bf16")
def test_a_teacher_under_ddp_passes_both_checks(runs, workspace, capsys):
    settings = *objective_settings(workspace)["distill"], "train.max_steps=1", "data.eval_rows=0", "until=train"
    runs.on_card(*settings, "engine=ddp", "engine.processes_per_node=1")
    assert "warning" not in capsys.readouterr().err


def test_a_classifiers_steps_give_the_cpus_row_losses(runs, workspace):
    write_rows(workspace / "tickets.jsonl", [{"prompt": f"Ticket {at}", "answer": "ab"[at % 2]} for at in range(20)])
    settings = f"data.path={workspace}/tickets.jsonl", "train.max_steps=2", "data.eval_rows=0", "until=train"
    both = runs.on_card(*settings, "device.precision=fp32"), runs.on_cpu(*settings)
    on_card, on_cpu = (list(read_state(run.path / "checkpoint").row_losses) for run in both)
    assert on_cpu and on_card == pytest.approx(on_cpu, rel=1e-3)
