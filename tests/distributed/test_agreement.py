"""Every engine, on two real ranks, against one process. One torchrun serves all cases, since starting takes long."""

import json
import os
import sys

import pytest
import torch
from safetensors.torch import load_file

from ftpipe.cli.main import main
from ftpipe.training.step_plan import FAST_PATHS
from tests.families import family_model
from tests.fork_server import run_forked
from tests.support import ROOT, Pipeline, Run, chat_rows, inside, objective_settings, pair_rows, tiny_model, write_rows
from tests.vision import conversations, said, vision_model, write_conversations

# One worker runs the whole file, so that the ranks start once.
pytestmark = [pytest.mark.slow, pytest.mark.longest, pytest.mark.xdist_group("agreement")]

ENGINES = ["ddp", "zero2", "zero3", "fsdp"]
COMMON = [
    "train.lr=3e-3",
    "train.max_grad_norm=0.25",
    "train.weight_decay=0.1",
    "train.adam_beta1=0.8",
    "data.eval_rows=3",
    "export.formats=[merged]",
]
# Five rows make uneven hands and uneven numbers of passes. The last step has one row, so one rank has none.
UNEVEN = ["train.batch_size=5", "train.epochs=1", "device.max_tokens=90"]
OVERFLOWING = "device.precision=fp16 train.loss_scale_start=2147483648 train.loss_scale_factor=256 train.max_steps=4"
IMAGES = ["model.name=vision", "data.path=pictured.jsonl", "data.eval_path=rows.jsonl"]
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
    "bf16": [*UNEVEN, "method=full", "device.precision=bf16"],
    "qlora": ["method=qlora", "train.show_answers=1", "eval.score=exact", "eval.max_new_tokens=3"],
    "qlora in bf16": ["method=qlora", "device.precision=bf16", "device.gradient_checkpointing=true"],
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
    # Most rows are text, so a rank often has no image.
    "images": [*UNEVEN, *IMAGES, "train.show_answers=3", "eval.score=exact", "eval.max_new_tokens=3"],
    "a tower": [*UNEVEN, *IMAGES, "method.vision=tower", "export.formats=[adapter]"],
}
PAIRS = [(engine, recipe) for engine in ENGINES for recipe in ("lora", "full", "bf16", "fp16", "dpo")]
PAIRS += [("fsdp", "qlora"), ("fsdp", "qlora in bf16"), ("fsdp", "4-bit experts")]
PAIRS += [("ddp", "qlora"), ("zero2", "qlora"), ("ddp", "osft"), ("fsdp", "osft"), ("fsdp", "static")]
PAIRS += [("zero3", "awkward"), ("fsdp", "awkward")]
PAIRS += [("zero3", "experts"), ("fsdp", "experts"), ("zero2", "4-bit experts")]
PAIRS += [("ddp", "images"), ("fsdp", "images"), ("ddp", "a tower"), ("fsdp", "a tower"), ("zero2", "a tower")]
# Their settings need the folder. In the last step one rank has no prompt, and GRPO's one group is split.
OBJECTIVES = {"grpo": "full", "kto": "lora", "distill": "full", "on-policy": "full"}
PAIRS += [(engine, name) for engine in ("ddp", "fsdp") for name in OBJECTIVES] + [("zero3", "distill")]
OFFLOADS = [("zero2", "optimizer"), ("zero3", "parameters"), ("fsdp", "parameters")]
SAVING = ["train.save_every=1"]
RELAY = ["method=full", "train.max_steps=7", "train.save_every=1"]
# Each engine, with the steps that it takes and whether its second rank has a disk of its own.
LEGS = [("zero2", 1, False), ("zero3", 1, False), ("fsdp", 2, True), ("ddp", 1, True), ("zero2", 1, True)]
# The MLPs' shards are whole blocks of moments, and the odd vocabulary's are not.
IN_8_BITS = ["model.name=wide", "method=full", "train.optimizer=adamw_8bit", "train.max_steps=5"]


def merged(*settings):
    return list({line.partition("=")[0]: line for line in [*COMMON, *settings]}.values())


class ProcessGroup:
    def __init__(self, folder, model):
        self.pipeline = pipeline = Pipeline(folder, model)
        write_rows(pipeline.data, chat_rows(14))
        write_rows(folder / "pairs.jsonl", pair_rows(14))
        gemma = tiny_model(folder / "gemma", "gemma3_text", head_dim=8, hidden_size=48, dtype="bfloat16")
        assert {each.dtype for each in load_file(gemma / "model.safetensors").values()} == {torch.bfloat16}
        tiny_model(folder / "wide", intermediate_size=512, vocab_size=389)
        family_model(folder / "moe", "qwen3_5_moe_text")
        vision_model(folder / "vision", "qwen3_vl")
        write_conversations(folder)
        texts = [[said("user", row["question"]), said("assistant", row["answer"])] for row in chat_rows(8)]
        write_rows(folder / "pictured.jsonl", [{"messages": each} for each in [*conversations()[2:5], *texts]])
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
        for leg, (engine, steps, is_apart) in enumerate(LEGS):
            cases[f"relay-{leg}"] = case("relay", f"engine={engine}", *RELAY, stop_after=steps, has_own_disk=is_apart)
        for leg in range(2):
            cases[f"8-bit-{leg}"] = case("8-bit", "engine=fsdp", *IN_8_BITS, stop_after=2)
        cases["zero3-full"]["overrides"] += SAVING
        cases["ddp-full"]["runs_out_of_memory"] = True
        # With the other engine's decomposition.
        cases["osft-again"] = case("ddp-osft", "engine=fsdp", *RECIPES["osft"], "method.unfreeze_rank_ratio=0.5")
        cases["osft-again"]["overrides"][-1] = "output=runs/osft-again"
        self.cases = cases
        (folder / "cases.json").write_text(json.dumps(cases))
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        script = [str(ROOT / "tests/distributed/under_torchrun.py"), "cases.json", "records.json"]
        # An empty folder for compiled extensions shows that DeepSpeed builds none.
        variables = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_EXTENSIONS_DIR": str(folder / "extensions")}
        self.done = run_forked([*torchrun, "--nproc-per-node=2", *script], cwd=folder, env=os.environ | variables)
        (folder / "stderr").write_text(self.done.stderr)
        self.records = json.loads((folder / "records.json").read_text()) if (folder / "records.json").exists() else {}

    def run(self, name):
        assert name in self.records, self.done.stderr[-3000:]
        return Run.of(self.records[name])

    def seen(self, name, rank):
        return set(json.loads((self.pipeline.folder / f"seen-{name}-{rank}.json").read_text()))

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
    assert max(line["grad_norm"] or 0 for line in run.metrics) > 0.25
    assert bool(facts["device_checked_up_to"]) == (facts["arithmetic"] != "fp32")
    if recipe == "fp16":
        assert [line["skipped"] for line in run.metrics] == [True, True, False, False]
    assert_same_run(run, alone, 5e-3 if recipe == "fp16" else 1e-2 if "bf16" in recipe else 1e-4)


@pytest.mark.parametrize("engine", ["zero2", "zero3", "fsdp"])
def test_a_sharded_engine_communicates_in_the_runs_precision(ranks, engine):
    for recipe, dtype in (("bf16", "torch.bfloat16"), ("full", "torch.float32")):
        assert {each.split()[1] for each in ranks.seen(f"{engine}-{recipe}", 0) - {"wrote"}} == {dtype}


def test_ddp_reduces_during_the_backward_and_retries_a_step_that_one_rank_fails_in_it(ranks):
    assert ranks.seen("ddp-lora", 0) == {"all_reduce torch.float32 in backward", "wrote"}
    assert ranks.done.stderr.count("Out of memory. Trying again") == 1


def test_each_rank_writes_its_own_part_and_a_result_has_its_weights_in_one_file(ranks):
    for engine in ("zero2", "zero3", "fsdp"):
        files = sorted((ranks.run(f"{engine}-full").path / "checkpoint").glob("*.safetensors"))
        assert [each.stem for each in files] == ["optimizer-00000", "optimizer-00001", "weights"]
        assert [each.stat().st_size / files[2].stat().st_size for each in files] == pytest.approx([1, 1, 1], rel=0.1)
        assert "wrote" in ranks.seen(f"{engine}-full", 1)
    assert "wrote" not in ranks.seen("relay-2", 1)


def test_an_earlier_step_that_is_in_parts_is_exported_and_left_as_it_is(ranks):
    runs = ranks.run("zero3-full"), ranks.alone(*RECIPES["full"], *SAVING, "cache=caches/saving", "output=runs/saving")
    (early,) = ranks.pipeline.folder.glob("caches/zero3-full/train/*/step-00000002")
    with inside(ranks.pipeline.folder):
        for run in runs:
            assert main(["export", f"{run.path}@2"]) == 0
    ours, expected = (load_file(next(run.path.glob("*2/merged/model.safetensors"))) for run in runs)
    assert all(torch.allclose(ours[name], tensor, atol=1e-4) for name, tensor in expected.items())
    assert sorted(path.name for path in early.glob("weights*")) == [f"weights-0000{n}.safetensors" for n in "01"]


@pytest.mark.parametrize("step", ["", "@2"])
def test_a_run_that_is_chained_from_parts_merges_them_once(ranks, step, capsys):
    parent = f"model.name={ranks.run('zero3-full').path}{step}"
    first = ranks.alone(parent, "until=train")
    capsys.readouterr()
    again = ranks.alone(parent, "until=train")
    assert "Merging" not in capsys.readouterr().err and again.record["train_key"] == first.record["train_key"]


def test_osft_spreads_its_decomposition_over_the_ranks_and_caches_it(ranks):
    def decomposed(name):
        return [{each for each in ranks.seen(name, rank) if each.startswith("SVD")} for rank in range(2)]

    for first, second in (decomposed("ddp-osft"), decomposed("fsdp-osft")):
        assert (len(first), len(second), len(first | second)) == (7, 7, 14)
    assert decomposed("osft-again") == [set(), set()] and ranks.run("osft-again").record["status"] == "done"


def test_an_8_bit_optimizer_under_fsdp_resumes_there_and_in_one_process(ranks):
    ended = ranks.alone(*IN_8_BITS, "cache=caches/8-bit", "output=runs/8-bit")
    assert ended.record["stages"]["train"]["reason"] == "from step 4"
    assert_same_run(ended, ranks.alone(*IN_8_BITS))


@pytest.mark.shows("engine.offload")
@pytest.mark.parametrize("engine", [engine for engine, _ in OFFLOADS])
def test_offloading_changes_no_result(ranks, engine):
    assert_same_run(ranks.run(f"{engine}-offload"), ranks.alone(*RECIPES["full"]))


def test_a_run_is_handed_from_engine_to_engine_and_ends_in_one_process(ranks):
    assert [ranks.records.get(f"relay-{leg}") for leg in range(5)] == ["stopped"] * 5, ranks.done.stderr[-3000:]
    ended = ranks.alone(*RELAY, "cache=caches/relay", "output=runs/relay")
    assert ended.record["stages"]["train"]["reason"] == "from step 6"
    assert_same_run(ended, ranks.alone(*RELAY))


def test_a_rank_that_waits_for_one_that_has_ended_ends_too(ranks):
    assert (
        ranks.done.returncode == 1 and "error: The first rank has ended, and another still waits" in ranks.done.stderr
    )


def test_zero_on_a_cpu_compiles_nothing(ranks):
    assert ranks.run("zero2-lora").record["status"] == "done"
    assert not list(ranks.pipeline.folder.glob("extensions/**/*.so"))


def test_one_rank_prints_and_data_stages_run_once(ranks):
    assert len(ranks.records) == len(ranks.cases) and ranks.done.stdout == ""
    assert ranks.done.stderr.count("prepare   ") == len(ranks.records)
    assert ranks.done.stderr.count("prepare   ran") == 5
    assert ranks.done.stderr.count("  engine    zero3, 2 ranks\n") == sum("zero3" in name for name in ranks.records) + 1
