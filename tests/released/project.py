"""The project folders that releases left behind: where they are unpacked, and how their runs are read."""

import io
import json
import shutil
import tarfile
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import pytest
from filelock import FileLock

HERE = Path(__file__).parent
# Runs and caches hold absolute paths under their digests. So they are unpacked where they were written, unedited.
PLACE = Path("/tmp/ftpipe-released")
ON_CPU = "device=cpu device.precision=fp32 device.threads=1"
CURVES = ("loss", "grad_norm", "lr", "tokens", "reward", "eval_loss", "eval_reward")

# The commands of 6b36cf5. A later release's are in its expected.json.
_COMMON = f"{ON_CPU} train.batch_size=4 train.lr=3e-3 data.eval_rows=4"
_ON_ROWS = f"{_COMMON} model.name=model data.path=rows.jsonl"
FINISHED = {
    "lora": f"{_ON_ROWS} train.max_steps=4 method.rank=4",
    "qlora": f"{_COMMON} model.name=wide data.path=rows.jsonl train.max_steps=4 method=qlora method.rank=4",
    "full": f"{_ON_ROWS} train.max_steps=4 method=full",
    "osft": f"{_ON_ROWS} train.max_steps=4 method=osft",
    "dpo": f"{_COMMON} model.name=model data.path=pairs.jsonl train.max_steps=4 objective=dpo method.rank=4",
    "chained": f"{_COMMON} model.name=runs/lora data.path=rows.jsonl train.max_steps=4 method=dora method.rank=4",
}
_SHORT = f"{_COMMON} data.path=rows.jsonl train.max_steps=3 method.rank=2"
ON_EXPERTS = {
    "lora": f"{_SHORT} model.name=qwen",
    "qlora": f"{_SHORT} model.name=qwen method=qlora",
    # peft adapted its routed experts too, since their names are those of the shared expert's layers.
    "shared_names": f"{_SHORT} model.name=deepseek",
}
INTERRUPTED = f"{_ON_ROWS} train.max_steps=40 method.rank=2 method.dropout=0.1"
# Only keyed, which needs no device.
KEYED = [
    "device=cpu device.precision=fp32",
    "device=cuda device.precision=bf16 method=qlora method.double_quant=false train.optimizer=paged_adamw_8bit",
    "device=cuda device.precision=fp16 train.loss_scale_start=1024",
    "device=cuda device.precision=fp16 train.loss_scale=128 method=dora method.rslora=true",
    "device=hpu method=full engine=fsdp train.length_groups=2 device.master_weights=true",
    "device=hpu method=osft method.unfreeze_rank_ratio=0.5 train.schedule=wsd train.warmup_steps=2",
    "device=mlx device.precision=bf16 method=qlora train.epochs=2.5 seed=7",
    "device=cpu device.precision=bf16 device.master_weights=false train.shuffle=false train.schedule=constant",
    "device=hpu method.targets=[q_proj,v_proj] method.modules_to_save=[lm_head] method.alpha=8",
    "device=hpu train.early_stopping=2 train.eval_every=epoch train.weight_decay=0.1 train.max_grad_norm=0",
    "device=hpu data.system=Brief. data.reasoning=strip data.max_length=64 data.overflow=truncate",
    "device=hpu data.streaming=true train.max_steps=2 data.shuffle_buffer=8 data.broken_rows=skip",
    "device=hpu data.columns={prompt:answer,answer:question} data.eval_path=more.jsonl model.chat_template=chatml",
    "device=hpu data.path=pairs.jsonl objective=dpo",
    "device=hpu data.path=pairs.jsonl objective=dpo objective.loss=simpo objective.sft_weight=0.5",
    "device=hpu data.path=[{path:rows.jsonl,weight:2},more.jsonl] data.encoding=utf-8",
]


def place_of(release):
    return PLACE if release == "6b36cf5" else Path(f"{PLACE}-{release}")


@contextmanager
def occupied(place=PLACE):
    """The place, empty, for one process at a time."""
    with FileLock(place.with_suffix(".lock"), mode=0o666):
        shutil.rmtree(place, ignore_errors=True)
        place.mkdir()
        try:
            yield place
        finally:
            shutil.rmtree(place)


@contextmanager
def unpacked(release, project):
    """A project in its place. Gives what the release itself went on to compute."""
    if (place := place_of(release)).resolve() != place:
        pytest.skip(f"the released runs name {place}, which is a link here")
    with occupied(place):
        with tarfile.open(HERE / release / f"{project}.tar.xz") as archive:
            archive.extractall(place, filter="data")
        yield expected_of(release)


def expected_of(release):
    return json.loads((HERE / release / "expected.json").read_text())


def releases_with(project):
    return sorted(path.parent.name for path in HERE.glob(f"*/{project}.tar.xz"))


def close_to(values):
    """The release ran on another CPU."""
    return pytest.approx(values, rel=1e-4, abs=1e-5)


def assert_keeps(now, then):
    """A part of run.json has every value that it had. Figures that were measured again may differ in rounding."""
    from ftpipe.pipeline.setting_declarations import flattened

    now = flattened(now)
    for name, value in flattened(then).items():
        assert now[name] == (close_to(value) if isinstance(value, float) else value), name


def assert_curves(run, recorded, last=0):
    curves = curves_of(run, last)
    assert {"loss", "grad_norm"} <= recorded.keys()
    for name, curve in recorded.items():
        # A rate can be smaller than what a loss may be off by.
        assert curves[name] == (pytest.approx(curve) if name == "lr" else close_to(curve)), name


def printed(*arguments):
    """Run a command that must succeed, and return its stdout."""
    from ftpipe.cli.main import main

    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)) as stdout:
        assert main([str(each) for each in arguments]) == 0
    return stdout.buffer.getvalue().decode()


def keys_of(line):
    import ftpipe

    rows = [] if "data.path=" in line else ["data.path=rows.jsonl"]
    record = ftpipe.run(["model.name=model", *rows, *line.split(), "until=tokenize", "cache=keyed", "log_level=error"])
    return {**{name: stage["key"] for name, stage in record["stages"].items()}, "train": record["train_key"]}


def assert_recognizes_keys(keys):
    """The migration computes the train key that a release gave each of these commands."""
    from ftpipe.config.compose import compose
    from ftpipe.config.hydra_app import HydraApp
    from ftpipe.pipeline.setting_declarations import keyed_values, with_values
    from ftpipe.reports.console import Display
    from ftpipe.runs.context import Context
    from ftpipe.runs.migrations import assumed_settings
    from ftpipe.stages.run_identity import _command_inputs

    assert len(keys) >= 12
    for line, released in keys.items():
        rows = [] if "data.path=" in line else ["data.path=rows.jsonl"]
        config = compose(HydraApp(), ["model.name=model", *rows, *line.split(), "until=tokenize", "cache=keyed"]).config
        assumed = assumed_settings(keyed_values(config), Context(config, Display("error")).model)
        changed = "train.lr", "train.epochs", "train.result", "data.merge_labels"
        changed += "data.max_length", "data.overflow", "data.test_rows"
        config = with_values(config, {key: assumed[key] for key in changed})
        computed = _command_inputs(Context(config, Display("error")))
        assert released["train"] in computed.released_train_keys(vars(config.method), {}), line
        # A run's key may hold the targets in the order of an earlier run, which only a deleted cache knew.
        assert released["train"] in computed.released_train_keys(
            {"targets": (config.method.targets or [])[::-1]}, {}
        ), line


def metrics_of(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def losses_of(run):
    return [line["loss"] for line in metrics_of(run)]


def curves_of(run, last=0):
    """Each metric by its step, as in JSON: of all steps, or of the last so many."""
    lines = metrics_of(run)[-last:]
    curves = {name: {str(line["step"]): line[name] for line in lines if name in line} for name in CURVES}
    return {name: curve for name, curve in curves.items() if curve}


def runs_under(folder):
    return sorted(str(path.parent) for path in Path(folder).glob("*/run.json") if not path.parent.is_symlink())


def record_of(run):
    return json.loads(Path(run, "run.json").read_text())


def plain_logits(folder):
    """A few logits of a merged model, as plain transformers computes them."""
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    has_tower = "vision_config" in json.loads(Path(folder, "config.json").read_text())
    loader = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    with torch.no_grad():
        return loader.from_pretrained(folder)(torch.arange(1, 300, 20)[None]).logits[0, -1, :12].tolist()


def on_one_process(command):
    """A command's overrides, less its engine. A checkpoint belongs to none, and starting ranks is slow."""
    return [word for word in command.split() if not word.startswith("engine=")]
