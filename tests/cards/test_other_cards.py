"""Cards and builds that differ from the three main simulated ones in one respect, and machines without a card."""

import json
import subprocess
import sys

import pytest

from ftpipe.backends.torch.forward_backward import LossModel
from ftpipe.pipeline.errors import InputError
from ftpipe.training.step_plan import FAST_PATHS
from tests.cards.simulated.catalog import environment
from tests.support import Run, chat_rows, tiny_model, write_rows

pytestmark = pytest.mark.slow

AUTO = "device=auto", "device.precision=auto", "data.eval_rows=0", "train.max_steps=2", "until=train", "output=run"
DESCRIBE = """
import json, os, sys
from ftpipe.hardware.selection import choose_device, set_environment
from ftpipe.hardware.settings import DeviceSettings
from pathlib import Path
settings = DeviceSettings(**json.loads(sys.argv[1]))
set_environment(settings)
device = choose_device(settings, must_exist=True)
device.type.set_environment(Path("cache"))
assert "torch" not in sys.modules
print(json.dumps({**vars(device), **os.environ}))
"""


@pytest.fixture
def on(workspace):
    """Return the environment with a card. The test fails if that card saw a fault."""
    faults = workspace / "faults"
    yield lambda name, **changes: environment(name, faults, **changes)
    assert not faults.exists(), faults.read_text()


def described(variables, **settings):
    done = subprocess.run(
        [sys.executable, "-c", DESCRIBE, json.dumps(settings)], env=variables, capture_output=True, text=True
    )
    return json.loads(done.stdout) if done.returncode == 0 else done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "changes", "precision"),
    [("v100", {}, "fp16"), ("h100", {"flash": "missing"}, "bf16"), ("mi300", {"flash": "top-left"}, "bf16")],
    ids=["V100", "a build without flash attention", "ROCm with a misaligned mask"],
)
def test_without_a_usable_flash_kernel_all_four_fast_paths_stay(pipeline, on, name, changes, precision):
    done = pipeline.command(*pipeline.overrides(*AUTO), env=on(name, **changes))
    assert done.returncode == 0 and "device=auto picked cuda: found 1 CUDA GPU." in done.stderr, done.stderr
    run = Run.of({**json.loads((pipeline.folder / "run/run.json").read_text()), "path": pipeline.folder / "run"})
    facts = run.record["training"]
    assert (facts["arithmetic"], facts["fast_paths"], facts["flash_attention"]) == (precision, list(FAST_PATHS), False)
    assert run.losses == pytest.approx(pipeline.run(*AUTO[2:-1]).losses, rel=1e-2)


def test_a_torch_without_kernels_for_the_card_is_named(pipeline, on):
    early = pipeline.command("+recipe=llama_qlora", "device=cuda", env=on("v100", cuda="13.0"))
    assert early.returncode == 2 and "no kernels for this GPU's compute capability 7.0" in early.stderr
    assert "no kernels" in described(on("v100", cuda="13.0"))["reason"]
    late = pipeline.command(*pipeline.overrides(*AUTO), env=on("v100", cuda="12.8", oldest_generation=(7, 5)))
    assert late.returncode == 2 and "Traceback" not in late.stderr
    assert "cannot compute on the Simulated V100" in late.stderr and "built for sm_75" in late.stderr


def test_auto_precision_follows_the_generation(on):
    generations = {(6, 1): "fp32", (7, 0): "fp16", (7, 5): "fp16", (8, 6): "bf16"}
    assert {each: described(on("v100", generation=each))["precision"] for each in generations} == generations
    assert described(on("t4"), tf32=True)["precision"] == "fp32"
    assert "no bf16 arithmetic" in described(on("t4"), precision="bf16")
    assert "Remove device.master_weights=false" in described(on("t4"), master_weights=False)
    assert "built without CUDA" in described(on("t4", cuda=None), kind="cuda")


def test_gemma_gets_fp32_on_a_t4_and_its_cached_run_imports_no_torch(pipeline, on):
    settings = pipeline.overrides(*AUTO, f"model.name={tiny_model(pipeline.folder / 'gemma', 'gemma2', head_dim=8)}")
    done = pipeline.command(*settings, env=on("t4"))
    assert done.returncode == 0 and "Gemma 2 overflows in fp16" in done.stderr, done.stderr
    assert json.loads((pipeline.folder / "run/run.json").read_text())["training"]["arithmetic"] == "fp32"
    code = "import sys, ftpipe; print(ftpipe.run(sys.argv[1:])['precision'], 'torch' in sys.modules)"
    again = subprocess.run([sys.executable, "-c", code, *settings], env=on("t4"), capture_output=True, text=True)
    assert again.stdout.split()[-2:] == ["fp32", "False"], again.stderr


def test_device_cards_narrows_the_variable_that_rocm_reads(on):
    found = described({**on("mi300", count=4), "HIP_VISIBLE_DEVICES": "2,3"}, cards=[1])
    assert (found["kind"], found["count"], found["HIP_VISIBLE_DEVICES"]) == ("cuda", 1, "3")


def test_gaudis_variables_are_set_before_torch_is_imported(on):
    found = described(on("gaudi"), cards=[1])
    wanted = {"PT_HPU_LAZY_MODE": "0", "PT_HPU_AUTOLOAD": "1", "HABANA_VISIBLE_MODULES": "1", "kind": "hpu", "count": 1}
    assert found.items() >= wanted.items() and found["PT_HPU_RECIPE_CACHE_CONFIG"].startswith("cache/hpu-graphs")
    assert described(on("gaudi"))["reason"] == "found 2 HPUs"


def test_fsdp_on_two_gaudis_asks_only_for_reductions_that_hccl_has(pipeline, on):
    write_rows(pipeline.data, chat_rows(8))
    settings = "method=osft", "train.lr=1e-3", "data.eval_rows=0", "train.max_steps=2", "until=train"
    done = pipeline.command(*pipeline.overrides(*settings, "device=hpu", "engine=fsdp", "output=run"), env=on("gaudi"))
    assert done.returncode == 0, done.stderr
    run = Run.of({**json.loads((pipeline.folder / "run/run.json").read_text()), "path": pipeline.folder / "run"})
    assert (run.record["training"]["device"], run.record["training"]["ranks"]) == ("hpu", 2)
    alone = pipeline.run(*settings)
    for figure in ("loss", "grad_norm"):
        assert [line[figure] for line in run.metrics] == pytest.approx(
            [line[figure] for line in alone.metrics], rel=1e-4
        )


@pytest.mark.parametrize(("installed", "cause"), [(False, "habana_frameworks"), (True, "hl-smi")])
def test_without_an_hpu_it_exits_before_any_download(pipeline, hub, on, installed, cause):
    variables = hub.environment
    if installed:
        gaudi = on("gaudi", count=0)
        variables |= {name: gaudi[name] for name in gaudi if name.startswith(("PYTHONPATH", "SIMULATED_"))}
    done = pipeline.command("+recipe=llama_qlora", "device=hpu", env=variables)
    assert done.returncode == 2 and cause in done.stderr and "needs an HPU" in done.stderr
    assert "Traceback" not in done.stderr and "GPU" not in done.stderr
    assert not hub.downloads and "Llama" not in done.stderr


def test_data_is_prepared_without_a_card(pipeline):
    assert pipeline.run("device=hpu", "until=tokenize").executed == ["prepare", "bound", "tokenize"]
    assert pipeline.run().executed == ["train", "export"]
    with pytest.raises(InputError, match="needs an HPU"):
        pipeline.run("device=hpu")


def test_gaudis_wording_for_out_of_memory_halves_the_budget(pipeline, monkeypatch, capsys):
    forward = LossModel.loss_of

    def limited(self, current, *rest):
        if current.tokens > 100:
            raise RuntimeError("[Rank:0] FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::268435456")
        return forward(self, current, *rest)

    monkeypatch.setattr(LossModel, "loss_of", limited)
    assert len(pipeline.run("device.static_shapes=true", "train.batch_size=16").losses) == 3
    assert "Out of memory. Trying again" in capsys.readouterr().err
