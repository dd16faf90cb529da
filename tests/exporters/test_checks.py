"""Exports are reloaded and compared, and one that is wrong does not get out."""

import ctypes
import errno
import gc
import json
import shutil
import sys

import numpy as np
import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from ftpipe import FtpipeError
from ftpipe.cli.main import main
from ftpipe.data.probe_rows import ProbeRow
from ftpipe.exporters.adapter import AdapterFormat, adapter_logits
from ftpipe.exporters.format import format_named
from ftpipe.exporters.logit_check import Reference, attempted, compared, divergence
from ftpipe.exporters.merged import MergedFormat, merged_logits
from ftpipe.pipeline.atomic_files import read_json, write_json
from ftpipe.weights.base_weights import BaseWeights
from ftpipe.weights.streamed_model import StreamedModel
from tests.exporters.measuring import BOTH, as_trained, with_format
from tests.exporters.test_merged import rewrite
from tests.support import tiny_model

PROBE = [ProbeRow(list(range(3, 20)), [0, 7, 16]), ProbeRow([9, 8, 7], [2])]


def plain_logits(folder, probe):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return torch.cat([model(torch.tensor([row.ids])).logits[0, row.positions] for row in probe])


def after_writing(monkeypatch, name, damage):
    kind = type(format_named(name))
    write = kind.write
    monkeypatch.setattr(kind, "write", lambda *given: (write(*given), damage(given[2])))


def test_the_record_and_the_line_tell_the_checks_and_a_new_format_redoes_no_other(trained, pipeline, capsys):
    first = trained()
    assert not (first.path / "merged").exists()
    run = trained(BOTH)
    assert len(list((pipeline.folder / ".ftpipe/export").iterdir())) == 2
    assert run.record["exports"]["adapter"] == first.record["exports"]["adapter"]
    assert ", merged (check passed, KL " in capsys.readouterr().err
    probe = [ProbeRow(**row) for row in run.record["tokens"]["probe"]]
    base, merged = (plain_logits(folder, probe).log_softmax(-1) for folder in (pipeline.model, run.path / "merged"))
    to_base = torch.nn.functional.kl_div(merged, base, log_target=True, reduction="batchmean").item()
    for name, export in run.record["exports"].items():
        files = [path for path in (run.path / name).iterdir() if path.name != "README.md"]
        assert (export["path"], export["bytes"]) == (name, sum(path.stat().st_size for path in files))
        assert export["check"]["kl"] < 1e-9 and export["check"]["reason"] is None
        assert export["check"]["kl_to_base"] == pytest.approx(to_base, rel=1e-3)
    again = trained()
    assert not again.executed and again.record["exports"] == run.record["exports"]


def lose_the_tuning(folder, base):
    (folder / "model.safetensors").write_bytes((base / "model.safetensors").read_bytes())


def configure(**changes):
    return lambda folder, _: write_json(folder / "config.json", read_json(folder / "config.json") | changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lose_the_tuning, "lost the tuning"),
        (configure(rms_norm_eps=0.002), "above the limit"),
        (configure(tie_word_embeddings=True), "ties weights that differ"),
        (configure(num_hidden_layers=3), "do not make a model"),
    ],
)
def test_a_wrong_merge_fails_and_leaves_only_the_adapter(trained, pipeline, monkeypatch, damage, message):
    after_writing(monkeypatch, "merged", lambda folder: damage(folder, pipeline.model))
    with pytest.raises(FtpipeError, match=f"merged export failed its check: .*{message}.*The adapter is in out"):
        trained("export.formats=[merged]", "output=out")
    out = pipeline.folder / "out"
    record = read_json(out / "run.json")
    adapter, merged = record["exports"].values()
    assert (record["status"], merged["path"], merged["check"]["status"]) == ("failed", None, "failed")
    assert adapter["check"]["status"] == "passed" and (out / "adapter/adapter_model.safetensors").is_file()
    assert not list(pipeline.folder.rglob("*merged*"))


def test_a_full_disk_leaves_the_adapter_and_the_next_run_only_exports(trained, pipeline, monkeypatch):
    def fill(folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(FtpipeError, match="The disk is full"):
        after_writing(patch, "merged", fill)
        trained("export.formats=[merged]", "output=out")
    assert (pipeline.folder / "out/adapter/adapter_model.safetensors").is_file()
    assert not list(pipeline.folder.rglob("*merged*"))
    assert trained("export.formats=[merged]", "output=out").executed == ["export"]


@pytest.mark.parametrize(
    ("changes", "message"), [({"lora_alpha": 4}, "lost the tuning"), ({"r": 3}, "peft cannot load it")]
)
def test_a_wrong_adapter_fails_but_is_kept(trained, pipeline, monkeypatch, changes, message):
    def damage(folder):
        write_json(folder / "adapter_config.json", read_json(folder / "adapter_config.json") | changes)

    write = AdapterFormat.write
    after_writing(monkeypatch, "adapter", damage)
    for _ in range(2):
        with pytest.raises(FtpipeError, match=f"adapter export failed its check: .*{message}"):
            trained("output=out")
    assert "Check of `adapter`: failed" in (pipeline.folder / "out/adapter/README.md").read_text()
    monkeypatch.setattr(AdapterFormat, "write", write)
    assert trained("output=out").executed == ["export"]


def test_a_barely_trained_model_passes_and_says_that_it_cannot_be_told_from_its_base(trained):
    run = trained("device.precision=bf16", "train.lr=1e-8", "train.max_steps=1", BOTH)
    assert all("training changed too little" in each["check"]["reason"] for each in run.record["exports"].values())


def test_a_check_that_does_not_run_says_why_and_runs_once_it_can(trained, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("ftpipe.exporters.adapter.find_spec", lambda package: None)
        check = trained(checked=()).record["exports"]["adapter"]["check"]
    assert (check["status"], check["kl"], check["reason"]) == ("not run", None, "it needs torch and peft")
    assert trained().executed == ["export"]


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("name", ["adapter", "merged"])
def test_a_check_that_crashes_has_failed_and_is_not_cached(trained, pipeline, monkeypatch, name):
    settings, out = (f"export.formats=[{name}]", "output=out", "device.fast_paths=false"), pipeline.folder / "out"
    message = f"{name} export failed its check: the check crashed with KeyError: 'cos'.*The adapter is in out"
    with monkeypatch.context() as patch, pytest.raises(FtpipeError, match=message):
        patch.setattr(StreamedModel, "logits", raising(KeyError("cos")))
        trained(*settings)
    record = read_json(out / "run.json")
    assert (record["status"], record["exports"][name]["check"]["status"]) == ("failed", "failed")
    assert (out / "adapter/adapter_model.safetensors").is_file() and not (out / "merged").exists()
    assert not list((pipeline.folder / ".ftpipe/export").iterdir())
    assert trained(*settings).executed == ["export"]


def test_a_check_that_lacks_memory_is_made_again_without_writing_again(trained, pipeline, monkeypatch, capsys):
    def planned():
        capsys.readouterr()
        assert main(["plan", *pipeline.overrides(*settings), "--json"]) == 0
        return json.loads(capsys.readouterr().out)["stages"]["export"]["status"]

    settings = BOTH, "device.fast_paths=false", "train.lr=1e-2", "train.show_answers=0"
    with monkeypatch.context() as patch:
        patch.setattr(StreamedModel, "logits", raising(RuntimeError("DefaultCPUAllocator: can't allocate memory")))
        for _ in range(2):
            run = pipeline.run(*settings)
            assert "export" in run.executed and (run.path / "merged/model.safetensors").is_file()
            for check in (each["check"] for each in run.record["exports"].values()):
                assert check["status"] == "not run" and "too little memory" in check["reason"]
    assert planned() == "will run"
    for kind in (AdapterFormat, MergedFormat):
        monkeypatch.setattr(kind, "write", raising(AssertionError("written again")))
    for executed in (["export"], []):
        run = pipeline.run(*settings)
        assert run.executed == executed
        assert [each["check"]["status"] for each in run.record["exports"].values()] == ["passed", "passed"]
    assert planned() == "cached"


@pytest.mark.parametrize(
    ("learned", "kept", "noise", "status", "reason"),
    [
        (1, 1, 0.1, "passed", ""),
        (1, 1, 0.5, "failed", "above the limit"),
        (1, 1, np.nan, "failed", "not finite"),
        # Within the limit, and still wrong.
        (0.2, 0, 0.02, "failed", "lost the tuning"),
        (0.2, 0.4, 0.02, "failed", "lost the tuning"),
        # The noise is larger than what was learned, or rounding took a trifle away.
        (0.01, 1, 0.2, "passed", "training changed too little"),
        (0.15, 0, 0.2, "passed", "training changed too little"),
        (0.01, 0, 0, "passed", "training changed too little"),
        (0, 1, 0, "passed", "training changed too little"),
    ],
)
def test_verdicts(learned, kept, noise, status, reason):
    base, change, rounding = np.random.default_rng(0).normal(size=(3, 16, 100))
    exported = base + kept * learned * change + noise * rounding
    check = attempted(lambda: compared(exported, base + learned * change, base, 0.05))
    assert check["status"] == status
    assert reason in check["reason"] if reason else check["reason"] is None
    json.dumps(check, allow_nan=False)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("gemma2", {"head_dim": 8, "attn_logit_softcapping": 0.1, "sliding_window": 4}),
        ("opt", {}),
        ("mamba", {}),
        ("rwkv", {"rescale_every": 1}),
    ],
)
def test_block_by_block_is_the_plain_model(tmp_path, recorder, architecture, options):
    base = tiny_model(tmp_path / "base", architecture, **options)
    rewrite(base, lambda tensors: {name: each.bfloat16() for name, each in tensors.items()})
    logits = merged_logits(with_format(as_trained(base, tmp_path / "weights"), probe=PROBE), base, recorder)
    torch.testing.assert_close(torch.from_numpy(logits), plain_logits(base, PROBE), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs glibc's malloc_trim")
def test_the_check_never_holds_the_whole_model(tmp_path, recorder):
    def watch(name=None, tensor=None):
        ctypes.CDLL(None).malloc_trim(0)
        sizes.append(psutil.Process().memory_info().rss)
        return tensor

    sizes, base = [], tiny_model(tmp_path / "base", num_hidden_layers=12, hidden_size=256, intermediate_size=2048)
    files = as_trained(base, tmp_path / "weights").base
    watch()
    StreamedModel(BaseWeights.of(files, False, [], torch.float32, recorder), watch).logits(PROBE)
    assert len(sizes) > 100 and max(sizes) - sizes[0] < (base / "model.safetensors").stat().st_size / 3


@pytest.mark.skipif(sys.platform != "linux", reason="it needs glibc's malloc_trim")
def test_an_adapters_check_never_holds_the_whole_base_so_its_size_sets_no_limit(tmp_path, recorder, monkeypatch):
    def watched(base, name):
        ctypes.CDLL(None).malloc_trim(0)
        sizes.append(psutil.Process().memory_info().rss)
        return read(base, name)

    sizes, read = [], BaseWeights.tensor
    base = tiny_model(tmp_path / "base", num_hidden_layers=12, hidden_size=256, intermediate_size=2048)
    adapter = LoraConfig(r=1, target_modules=["up_proj"], use_dora=True)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), adapter).save_pretrained(tmp_path / "adapter")
    gc.collect()
    monkeypatch.setattr(BaseWeights, "tensor", watched)
    trained = with_format(as_trained(base, tmp_path / "weights"), probe=PROBE)
    logits = adapter_logits(trained, tmp_path / "adapter", recorder)
    assert len(sizes) > 100 and max(sizes) - sizes[0] < (base / "model.safetensors").stat().st_size / 3
    torch.testing.assert_close(torch.from_numpy(logits), plain_logits(base, PROBE), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("device", ["cpu", "mlx"])
def test_an_adapter_from_16_bits_is_not_blamed_for_their_rounding(pipeline, device):
    if device == "mlx":
        pytest.importorskip("mlx.core")
    # As published models are, so that training holds the very weights that the check reads.
    shutil.copytree(pipeline.model, "in_bf16")
    AutoModelForCausalLM.from_pretrained(pipeline.model, dtype=torch.bfloat16).save_pretrained("in_bf16")
    run = pipeline.run("model.name=in_bf16", f"device={device}", "device.precision=bf16", "train.show_answers=0")
    check = run.record["exports"]["adapter"]["check"]
    # bf16's own rounding gives 1e-6 and more. On MLX, the first norm still rounds.
    assert check["kl"] < (1e-9 if device == "cpu" else 1e-6) and check["reason"] is None


@pytest.mark.parametrize(
    ("kept", "status", "reason"),
    [
        (1, "passed", None),
        (0.6, "passed", "rounding weakens"),
        (0, "failed", "lost the tuning"),
        (2, "failed", "limit"),
    ],
)
def test_an_export_may_be_the_tuned_model_in_either_arithmetic(tmp_path, kept, status, reason):
    base, change = np.random.default_rng(0).normal(size=(2, 16, 100))
    reference = Reference(base + 0.6 * change, base, tmp_path, base + change, base)
    assert divergence(reference.tuned, reference.exact_tuned) > 0.05
    check = reference.compare(lambda: base + kept * change, 0.05)
    assert check["status"] == status
    assert reason in check["reason"] if reason else check["reason"] is None
