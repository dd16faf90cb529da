"""Every engine, on two real ranks, against one process. One torchrun serves all cases, since starting takes long."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from ftpipe.training.batching.plan import FAST_PATHS
from tests.families import family_model
from tests.support import ROOT, Pipeline, Run, chat_rows, inside, objective_settings, pair_rows, tiny_model, write_rows

# One worker runs the whole file, so that the ranks start once.
pytestmark = pytest.mark.xdist_group("agreement")

ENGINES = ["ddp", "zero2", "zero3", "fsdp"]
COMMON = [
    "train.lr=3e-3",
    "train.max_grad_norm=0.5",
    "train.weight_decay=0.1",
    "train.adam_beta1=0.8",
    "data.eval_rows=3",
    "export.formats=[merged]",
]
# Five rows make uneven hands and uneven numbers of passes. The last step has one row, so one rank has none.
UNEVEN = ["train.batch_size=5", "train.epochs=1", "device.max_tokens=90"]
OVERFLOWING = "device.precision=fp16 train.loss_scale_start=2147483648 train.loss_scale_factor=256 train.max_steps=4"
RECIPES = {
    "lora": [
        *UNEVEN,
        "train.show_answers=3",
        "eval.score=exact",
        "eval.max_new_tokens=4",
        "export.formats=[adapter,merged]",
    ],
    "full": [*UNEVEN, "method=full", "device.gradient_checkpointing=true"],
    "fp16": OVERFLOWING.split(),
    "qlora": ["method=qlora"],
    "osft": ["method=osft", "train.lr=1e-3"],
    # A file in bf16, a scaled embedding, a tied head, token rows, and DoRA.
    "awkward": ["model.name=gemma", "method=dora", "model.chat_template=other.jinja"],
    "experts": [
        *UNEVEN,
        "train.show_answers=1",
        "eval.score=exact",
        "eval.max_new_tokens=3",
        "model.name=moe",
        "train.router_loss=0.1",
    ],
    "4-bit experts": ["model.name=moe", "method=qlora"],
    "static": ["device.static_shapes=true"],
    "dpo": [*UNEVEN, "objective=dpo", "objective.sft_weight=0.5", "data.path=pairs.jsonl"],
}
PAIRS = [(engine, recipe) for engine in ENGINES for recipe in ("lora", "full", "fp16", "dpo")]
PAIRS += [("ddp", "qlora"), ("zero2", "qlora"), ("ddp", "osft"), ("fsdp", "osft"), ("fsdp", "static")]
PAIRS += [("zero3", "awkward"), ("fsdp", "awkward")]
PAIRS += [("zero3", "experts"), ("fsdp", "experts"), ("zero2", "4-bit experts")]
# Their settings need the folder. In the last step one rank has no prompt, and GRPO's one group is split.
OBJECTIVES = {"grpo": "full", "kto": "lora", "distill": "full", "on-policy": "full"}
PAIRS += [(engine, name) for engine in ("ddp", "fsdp") for name in OBJECTIVES] + [("zero3", "distill")]
OFFLOADS = [("zero2", "optimizer"), ("zero3", "parameters"), ("fsdp", "parameters")]
RELAY = ["method=full", "train.max_steps=6"]


def merged(*settings):
    return list({line.partition("=")[0]: line for line in [*COMMON, *settings]}.values())


class ProcessGroup:
    def __init__(self, folder, model):
        self.pipeline = pipeline = Pipeline(folder, model)
        write_rows(pipeline.data, chat_rows(14))
        write_rows(folder / "pairs.jsonl", pair_rows(14))
        gemma = tiny_model(folder / "gemma", "gemma3_text", head_dim=8, hidden_size=48, dtype="bfloat16")
        assert {each.dtype for each in load_file(gemma / "model.safetensors").values()} == {torch.bfloat16}
        family_model(folder / "moe", "qwen3_5_moe_text")
        (folder / "other.jinja").write_text((model / "chat_template.jinja").read_text() + "{# not its own #}")

        own = objective_settings(folder)
        self.recipes = RECIPES | {name: [*UNEVEN, *own[name], f"method={each}"] for name, each in OBJECTIVES.items()}

        def case(name, *settings, **more):
            places = [f"cache=caches/{name}", "data_cache=caches/data", f"output=runs/{name}"]
            return {"overrides": pipeline.overrides(*merged(*settings), *places), **more}

        cases = {f"{e}-{recipe}": case(f"{e}-{recipe}", f"engine={e}", *self.recipes[recipe]) for e, recipe in PAIRS}
        for engine, what in OFFLOADS:
            name = f"{engine}-offload"
            cases[name] = case(name, f"engine={engine}", f"engine.offload={what}", *RECIPES["full"])
        for leg, engine in enumerate([*ENGINES, "ddp"]):
            cases[f"relay-{leg}"] = case("relay", f"engine={engine}", *RELAY, stop_after=1)
        (folder / "cases.json").write_text(json.dumps(cases))
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        script = [str(ROOT / "tests/engines/under_torchrun.py"), "cases.json", "records.json"]
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
        self.done = subprocess.run(
            [*torchrun, "--nproc-per-node=2", *script], cwd=folder, env=environment, capture_output=True, text=True
        )
        (folder / "stderr").write_text(self.done.stderr)
        self.records = json.loads((folder / "records.json").read_text()) if (folder / "records.json").exists() else {}

    def run(self, name):
        assert name in self.records, self.done.stderr[-3000:]
        return Run.of(self.records[name])

    def alone(self, *settings):
        with inside(self.pipeline.folder):
            return self.pipeline.run(*merged(*settings))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, model_folder):
    return ProcessGroup(tmp_path_factory.mktemp("ranks"), model_folder)


def assert_same_run(run, alone, tolerance=1e-4):
    for figure in ("loss", "grad_norm", "tokens"):
        expected = [line[figure] or 0 for line in alone.metrics]
        assert [line[figure] or 0 for line in run.metrics] == pytest.approx(expected, abs=tolerance, rel=tolerance), (
            figure
        )
    assert run.record["eval_loss"] == pytest.approx(alone.record["eval_loss"], abs=tolerance)
    assert [line.get("reward") for line in run.metrics] == [line.get("reward") for line in alone.metrics]
    assert run.record.get("eval_score") == alone.record.get("eval_score")
    assert run.record["answers"] == alone.record["answers"]
    for file in ("merged/model.safetensors", "adapter/adapter_model.safetensors"):
        if (alone.path / file).exists():
            ours, expected = load_file(run.path / file), load_file(alone.path / file)
            assert ours.keys() == expected.keys()
            for name, tensor in expected.items():
                assert (ours[name] - tensor).norm() <= 10 * tolerance * tensor.norm(), name


@pytest.mark.shows("engine.name")
@pytest.mark.parametrize(("engine", "recipe"), PAIRS)
def test_an_engine_gives_what_one_process_gives(ranks, engine, recipe):
    run, alone = ranks.run(f"{engine}-{recipe}"), ranks.alone(*ranks.recipes[recipe])
    facts = run.record["training"]
    assert (facts["engine"], facts["ranks"], run.record["train_key"]) == (engine, 2, alone.record["train_key"])
    assert facts["fast_paths"] == (["chunked loss"] if recipe == "static" else list(FAST_PATHS))
    for fact in ("parameters", "trainable_parameters", "weights"):
        assert facts[fact] == alone.record["training"][fact]
    assert max(line["grad_norm"] or 0 for line in run.metrics) > 0.5
    if recipe == "fp16":
        assert [line["skipped"] for line in run.metrics] == [True, True, False, False]
    assert_same_run(run, alone, 5e-3 if recipe == "fp16" else 1e-4)


@pytest.mark.shows("engine.offload")
@pytest.mark.parametrize("engine", [engine for engine, _ in OFFLOADS])
def test_offloading_changes_no_result(ranks, engine):
    assert_same_run(ranks.run(f"{engine}-offload"), ranks.alone(*RECIPES["full"]))


def test_a_run_is_handed_from_engine_to_engine_and_ends_in_one_process(ranks):
    assert [ranks.records.get(f"relay-{leg}") for leg in range(5)] == ["stopped"] * 5, ranks.done.stderr[-3000:]
    ended = ranks.alone(*RELAY, "cache=caches/relay", "output=runs/relay")
    assert ended.record["stages"]["train"]["reason"] == "from step 5"
    assert_same_run(ended, ranks.alone(*RELAY))


def test_one_rank_prints_and_data_stages_run_once(ranks):
    assert ranks.done.returncode == 0 and ranks.done.stdout == ""
    assert ranks.done.stderr.count("prepare   ") == len(ranks.records)
    assert ranks.done.stderr.count("prepare   ran") == 4
    assert ranks.done.stderr.count("  engine    zero3, 2 ranks\n") == sum("zero3" in name for name in ranks.records) + 1
