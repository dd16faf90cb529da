import signal
import subprocess
import sys

import pytest
import torch

from tests.plain import mean_loss, plain_rows
from tests.support import ROOT, chat_rows, write_rows
from tests.training.test_resume import adapter_bytes, wait_for_step

TEN_STEPS = "train.max_steps=10", "train.lr=5e-3", "train.weight_decay=0.1", "data.eval_rows=4"


@pytest.mark.slow_variants
@pytest.mark.parametrize("method", ["lora", "dora", "full"])
def test_ten_steps_give_the_cpus_losses_and_the_export_holds_them(pipeline, method):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    held_out = chat_rows(44)[40:]
    settings = *TEN_STEPS, f"method={method}", f"data.eval_path={write_rows(pipeline.folder / 'eval.jsonl', held_out)}"
    mlx, cpu = pipeline.run("device=mlx", *settings, "export.formats=[merged]"), pipeline.run(*settings, "until=train")
    assert mlx.record["training"]["device"] == "mlx"
    assert mlx.losses == pytest.approx(cpu.losses, abs=1e-3)
    assert [line["grad_norm"] for line in mlx.metrics] == pytest.approx([n["grad_norm"] for n in cpu.metrics], 1e-3)
    assert mlx.record["eval_loss"] == pytest.approx(cpu.record["eval_loss"], abs=1e-3)
    assert mlx.losses[-1] < mlx.losses[0] - 0.3
    merged, tokenizer = (kind.from_pretrained(mlx.path / "merged") for kind in (AutoModelForCausalLM, AutoTokenizer))
    with torch.no_grad():
        loss = mean_loss(merged, plain_rows(tokenizer, held_out)).item()
    assert loss == pytest.approx(mlx.record["eval_loss"]["after"], abs=1e-4)


def test_qlora_in_fp16_skips_steps_that_overflow_and_then_learns(pipeline):
    scale = f"train.loss_scale_start={2**30}", "train.loss_scale_factor=256"
    run = pipeline.run("device=mlx", "method=qlora", "device.precision=fp16", *TEN_STEPS, *scale)
    assert run.record["training"]["quantization"] == "4-bit affine"
    assert run.metrics[0]["skipped"]
    assert not run.metrics[-1]["skipped"]
    assert run.record["eval_loss"]["after"] < run.record["eval_loss"]["before"] - 0.3


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_adapter(pipeline):
    settings = "device=mlx", "train.max_steps=24", "train.lr=1e-2", "method.dropout=0.2", "train.save_every=2"
    unbroken, out = pipeline.run(*settings, "cache=other", "output=unbroken"), pipeline.folder / "out"
    pipeline.run(*settings, "until=tokenize")
    process = pipeline.start(*pipeline.overrides(*settings, "output=out"))
    wait_for_step(process, out / "metrics.jsonl", 5)
    process.kill()
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    resumed = pipeline.run(*settings, "output=out")
    assert resumed.record["stages"]["train"]["status"] == "resumed"
    assert resumed.losses == unbroken.losses
    assert adapter_bytes(out) == adapter_bytes(unbroken.path)


@pytest.mark.slow
def test_training_and_exporting_an_adapter_work_without_torch(pipeline):
    overrides = pipeline.overrides("device=mlx", "method=dora", "data.eval_rows=2", "train.max_steps=1", "output=out")
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); sys.modules.update(torch=None, peft=None); import ftpipe; "
    code += "print(ftpipe.run(sys.argv[1:])['exports']['adapter']['check']['reason'])"
    finished = subprocess.run([sys.executable, "-c", code, *overrides], capture_output=True, text=True)
    assert finished.stdout.strip() == "it needs torch and peft", finished.stderr
    assert adapter_bytes(pipeline.folder / "out")
