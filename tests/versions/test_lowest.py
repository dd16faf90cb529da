"""Real runs with the lowest Python and libraries that pyproject.toml allows, against those with the pinned ones."""

import json
import os
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from packaging.version import Version

from tests.families import family_model
from tests.support import ROOT, Pipeline, Run, pair_rows
from tests.vision import vision_model, write_conversations

pytest.importorskip("tomllib", reason="reading pyproject.toml needs Python 3.11")

from scripts.lowest_versions import lowest_versions

pytestmark = pytest.mark.xdist_group("lowest")

BOTH = "export.formats=[adapter,merged]"
WITHOUT_DENSE_MLPS = (
    "method.targets=[-mlp.gate_proj,-mlp.up_proj,-mlp.down_proj,"
    "-shared_experts.gate_proj,-shared_experts.up_proj,-shared_experts.down_proj]"
)
COMMON = "train.lr=3e-3", "data.eval_rows=4"
# Each run's settings, and how far its losses may lie from those with the pinned libraries.
RUNS = {
    "lora": ([BOTH], 1e-4),
    "qlora": (["method=qlora", BOTH], 1e-4),
    "full": (["method=full", "train.optimizer=adamw_8bit"], 1e-4),
    # Its rows are Parquet files in a folder with splits, which takes in datasets and pyarrow.
    "dpo": (["objective=dpo", "data.path=pairs"], 1e-4),
    "experts": (["model.name=moe", "method=qlora", BOTH], 1e-4),
    "images": (["model.name=vision", "data.path=rows.jsonl", BOTH], 1e-4),
    "bf16": (["device.precision=bf16", "device.gradient_checkpointing=true"], 5e-3),
}


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("lowest")
    (folder / "pairs").mkdir()
    for split in ("train", "test"):
        pq.write_table(pa.Table.from_pylist(pair_rows(40)), folder / f"pairs/{split}.parquet")
    family_model(folder / "moe", "qwen3_moe")
    family_model(folder / "deepseek", "deepseek_v3")
    vision_model(folder / "vision", "qwen3_vl")
    write_conversations(folder)
    return Pipeline(folder, model_folder)


@pytest.fixture(scope="module")
def lowest(lowest_libraries, pipeline):
    """One process runs them all, since most of its time goes to imports."""
    commands = {name: pipeline.overrides(*COMMON, *own, f"output={name}") for name, (own, _) in RUNS.items()}
    commands["dense MLPs"] = pipeline.overrides("model.name=deepseek")
    commands["without them"] = pipeline.overrides("model.name=deepseek", WITHOUT_DENSE_MLPS, BOTH)
    commands["fsdp"] = pipeline.overrides("engine=fsdp")
    packages = [name for name in lowest_versions() if name != "python"]
    environment = {"PYTHONPATH": str(ROOT), "PYTHONNOUSERSITE": "1", "FTPIPE_CACHE": "lowest-cache"}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(pipeline.folder / "hub-home")}
    python = lowest_libraries / "bin/python"
    done = subprocess.run(
        [python, "-m", "tests.versions.in_lowest", json.dumps(commands), json.dumps(packages)],
        cwd=pipeline.folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return json.loads((pipeline.folder / "outcomes.json").read_text())


def test_the_environment_has_the_declared_floors(lowest):
    found, declared = ({name: Version(each[name]) for name in each} for each in (lowest["versions"], lowest_versions()))
    assert found == declared, "run .ci/install-programs"
    assert {"python", "torch", "transformers", "peft"} <= set(found)


@pytest.mark.parametrize("name", RUNS)
def test_it_trains_and_exports_as_the_pinned_libraries_do(lowest, pipeline, workspace, name):
    (settings, tolerance), outcome = RUNS[name], lowest["outcomes"][name]
    assert outcome["status"] == 0, outcome["messages"]
    run = Run.of({**json.loads((pipeline.folder / name / "run.json").read_text()), "path": pipeline.folder / name})
    assert run.record["versions"]["torch"] == lowest["versions"]["torch"]
    assert run.record["training"]["fast_paths"] == ["packing", "prefix sharing", "chunked loss", "fused layers"]
    assert [each["check"]["status"] for each in run.record["exports"].values()] == ["passed"] * (1 + (BOTH in settings))

    for each in ("pairs", "moe", "vision", "pictures", "rows.jsonl"):
        (workspace / each).symlink_to(pipeline.folder / each)
    pinned = pipeline.run(*COMMON, *settings, "train.show_answers=0", "device.fast_paths=false", "until=train")
    # Keys hold the tokenizing libraries' versions. What makes it the same run does not.
    for part in ("settings", "inputs", "tokens"):
        assert run.record["identity"][part] == pinned.record["identity"][part] != {}
    assert run.losses == pytest.approx(pinned.losses, abs=tolerance)
    assert run.record["eval_loss"] == pytest.approx(pinned.record["eval_loss"], abs=tolerance)


def test_the_oldest_torch_is_recognised(lowest):
    outcome = lowest["outcomes"]["fsdp"]
    assert outcome["status"] == 2 and "engine=fsdp on a CPU needs torch 2.7" in outcome["messages"]


def test_layers_that_the_oldest_peft_would_skip_are_refused_with_targets_that_work(lowest):
    refused, repaired = (lowest["outcomes"][name] for name in ("dense MLPs", "without them"))
    assert refused["status"] == 2 and "cannot adapt model.layers.0.mlp.gate_proj" in refused["messages"]
    assert WITHOUT_DENSE_MLPS in refused["messages"] and repaired["status"] == 0, repaired["messages"]
