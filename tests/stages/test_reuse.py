import json
import os
import shutil
import weakref

import pytest
import yaml
from safetensors.torch import load_file, save_file

import ftpipe
from ftpipe import InputError
from ftpipe.backends.torch.backend import TorchBackend
from tests.support import STAGES, chat_rows, tiny_model, write_rows


def test_the_run_folder(pipeline):
    run = pipeline.run("seed=0")
    record = json.loads((run.path / "run.json").read_text())
    assert run.path == pipeline.folder / "runs" / f"run-{record['stages']['train']['key'][:8]}"
    assert run.record == {**record, "path": str(run.path)}
    assert [record[name] for name in ("format", "status", "device", "precision")] == [1, "done", "cpu", "fp32"]
    assert list(record["stages"]) == run.executed == STAGES
    assert {"step", "loss", "lr", "grad_norm", "tokens", "seconds"} <= set(run.metrics[0])
    assert yaml.safe_load((run.path / "config.yaml").read_text())["train"]["max_steps"] == 3
    assert sorted(path.name for path in pipeline.folder.iterdir()) == [".ftpipe", "data.jsonl", "runs"]


def test_only_what_a_change_touches_runs_again(pipeline, capsys):
    first = pipeline.run()
    again = pipeline.run("device.max_tokens=50", "train.log_every=1", "train.save_every=1")
    assert (again.executed, again.path, again.metrics) == ([], first.path, first.metrics)
    assert again.record["eval_loss"] == first.record["eval_loss"]
    capsys.readouterr()
    assert pipeline.run("train.lr=1e-3").executed == ["train", "export"]
    messages = capsys.readouterr().err
    assert "(train.lr changed)" in messages
    assert "tokenize  cached" in messages
    assert "before training" not in messages
    assert pipeline.run("export.formats=[adapter,merged]").executed == ["export"]
    moved = pipeline.data.rename(pipeline.folder / "año = 1.jsonl")
    assert pipeline.run(f"data.path={moved}").executed == []
    stamp = moved.stat()
    moved.write_text(moved.read_text().replace("river", "rover"))
    os.utime(moved, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert pipeline.run(f"data.path={moved}").executed == STAGES


@pytest.mark.shows("model.name")
def test_a_model_counts_by_its_content(pipeline, tmp_path):
    first = pipeline.run("until=train")
    copy = shutil.copytree(pipeline.model, tmp_path / "copy")
    assert pipeline.run(f"model.name={copy}", "until=train").executed == []
    tiny_model(copy, initializer_range=0.2)
    changed = pipeline.run(f"model.name={copy}")
    assert changed.executed == ["train", "export"]
    assert changed.losses != first.losses


def test_other_evaluation_data_is_evaluated_without_training_again(pipeline):
    one, other = (
        write_rows(pipeline.folder / f"{start}.jsonl", chat_rows(60)[start : start + 5]) for start in (40, 50)
    )
    first = pipeline.run(f"data.eval_path={one}", "train.eval_every=1")
    second = pipeline.run(f"data.eval_path={other}")
    fresh = pipeline.run(f"data.eval_path={other}", "cache=other", "output=fresh")
    assert not {"train", "export"} & set(second.executed)
    assert second.record["eval_loss"] == fresh.record["eval_loss"] != first.record["eval_loss"]
    assert [line.get("eval_loss") for line in second.metrics] == [None, None, fresh.record["eval_loss"]["after"]]


@pytest.mark.shows("until", "output")
def test_until_stops_and_the_same_folder_goes_on(pipeline):
    assert pipeline.run("until=tokenize", "output=out", "device=cuda", "device.precision=auto").executed == STAGES[:3]
    assert pipeline.run("until=train", "output=out").executed == ["train"]
    assert not (pipeline.folder / "out" / "adapter").exists()
    assert pipeline.run("output=out").executed == ["export"]
    assert (pipeline.folder / "out" / "adapter").exists()
    with pytest.raises(InputError, match="holds another training run"):
        pipeline.run("output=out", "train.lr=1e-3")


def test_until_does_not_call_an_unfinished_training_done(pipeline):
    def stop(line):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ftpipe.run(pipeline.overrides("output=out"), on_step=stop)
    assert pipeline.run("output=out", "until=tokenize").record["status"] == "interrupted"
    assert pipeline.run("output=out", "until=train").record["status"] == "done"
    assert pipeline.run("output=out", "until=tokenize").record["status"] == "done"


@pytest.mark.shows("cache")
def test_results_and_cache_do_not_depend_on_each_other(pipeline):
    run = pipeline.run("cache=elsewhere")
    weights = run.path / "adapter" / "adapter_model.safetensors"
    original = weights.read_bytes()
    with weights.open("r+b") as file:
        file.write(b"edited")
    os.environ["FTPIPE_CACHE"] = "elsewhere"
    assert pipeline.run().executed == []
    shutil.rmtree(pipeline.folder / "elsewhere")
    assert weights.read_bytes() == original
    assert not (pipeline.folder / ".ftpipe").exists()


def test_a_damaged_train_entry_is_rebuilt_from_its_checkpoint(pipeline, capsys):
    pipeline.run()
    next(pipeline.folder.glob(".ftpipe/train/*/entry.json")).write_bytes(b"")
    repaired = pipeline.run()
    assert "is damaged" in capsys.readouterr().err
    assert repaired.record["stages"]["train"]["reason"] == "from step 3"


def test_two_processes_share_one_training(pipeline):
    processes = [pipeline.start(*pipeline.overrides(f"output={name}")) for name in "ab"]
    assert [process.communicate()[0] for process in processes] == ["", ""]
    records = [json.loads((pipeline.folder / name / "run.json").read_text()) for name in "ab"]
    assert sorted(record["stages"]["train"]["status"] for record in records) == ["cached", "ran"]
    assert records[0]["eval_loss"] == records[1]["eval_loss"]


@pytest.mark.slow
@pytest.mark.shows("model.trust_remote_code")
def test_a_models_own_code_runs_only_when_trusted(pipeline, tmp_path):
    model = shutil.copytree(pipeline.model, tmp_path / "custom")
    (model / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "open('code-ran', 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (model / "config.json").write_text(json.dumps({**json.loads((model / "config.json").read_text()), **own}))
    with pytest.raises(InputError, match=r"model.trust_remote_code=true"):
        pipeline.run(f"model.name={model}")
    assert not (pipeline.folder / "code-ran").exists()
    arguments = pipeline.overrides(f"model.name={model}", "model.trust_remote_code=true")
    result = pipeline.command(*arguments, env={**os.environ, "HF_MODULES_CACHE": str(tmp_path / "modules")})
    assert result.returncode == 0, result.stderr
    assert (pipeline.folder / "code-ran").exists()


def test_a_finished_run_is_not_trained_again_after_the_cache_is_deleted(pipeline):
    first = pipeline.run()
    shutil.rmtree(pipeline.folder / ".ftpipe")
    again = pipeline.run("export.formats=[merged]")
    assert again.record["stages"]["train"]["reason"] == "from step 3"
    assert again.metrics == first.metrics
    assert (again.path / "merged" / "model.safetensors").exists()


def test_weight_shards_count_whatever_their_names(pipeline, tmp_path):
    model = shutil.copytree(pipeline.model, tmp_path / "renamed")
    weights = load_file(model / "model.safetensors")
    (model / "model.safetensors").rename(model / "part.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "part.safetensors")}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    first = pipeline.run(f"model.name={model}")
    save_file({name: tensor * 2 for name, tensor in weights.items()}, tmp_path / "doubled", {"format": "pt"})
    (tmp_path / "doubled").replace(model / "part.safetensors")
    assert pipeline.run(f"model.name={model}").losses != first.losses


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ("data.path=*.jsonl data.eval_path=data.jsonl", "12 of 40 evaluation rows overlap"),
        ("data.eval_split=train[:5] train.shuffle=false", "5 of 5 evaluation rows overlap"),
        ("data.eval_rows=30", "holds out most of the 40 rows"),
        ("data.eval_rows=0 data.eval_path=data.jsonl", "the evaluation data is not read"),
        ("train.warmup_steps=4", "never reaches train.lr"),
        ("data.split=train[5:] data.eval_split=train[:5]", None),
    ],
)
def test_settings_that_would_mislead_are_pointed_out(pipeline, capsys, settings, warning):
    pipeline.run(*settings.split())
    messages = capsys.readouterr().err
    assert warning in messages if warning else "warning" not in messages


def test_other_data_does_not_inherit_a_recipes_evaluation_rows(pipeline, capsys):
    pipeline.run("+recipe=quickstart", "until=bound")
    assert "4 held out" in capsys.readouterr().err


def test_the_model_is_freed_when_training_ends(pipeline, monkeypatch):
    layers, load = [], TorchBackend.__init__

    def watched(self, job):
        load(self, job)
        layers.extend(map(weakref.ref, self.model.modules()))

    monkeypatch.setattr(TorchBackend, "__init__", watched)
    pipeline.run("method=full", "until=train")
    assert layers
    assert all(layer() is None for layer in layers)
