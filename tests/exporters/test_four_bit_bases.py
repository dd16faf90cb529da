"""Bases that are stored in 4 bits train, and merge into ordinary models."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from ftpipe.cli.main import main
from ftpipe.training.step_plan import FAST_PATHS
from ftpipe.weights.dequantize import StoredTensors
from tests.exporters.measuring import BOTH, loaded, loss_of
from tests.support import tiny_model, tiny_tokenizer
from tests.tiny_multimodal import tiny_multimodal


def assert_merges(run, rel):
    before, after = run.record["eval_loss"].values()
    assert after < before - 0.05
    assert (
        not {"quantization", "quantization_config"} & json.loads((run.path / "merged/config.json").read_text()).keys()
    )
    model = loaded(AutoModelForCausalLM, run.path / "merged")
    assert loss_of(model, run.path / "merged") == pytest.approx(after, rel=rel)
    return model


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    ("architecture", "method", "kind", "more"),
    [
        ("llama", "lora", "nf4", {"bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16"}),
        ("llama", "dora", "fp4", {}),
        ("gpt2", "qlora", "nf4", {"bnb_4bit_quant_storage": "bfloat16"}),
    ],
)
def test_bitsandbytes(trained, tmp_path, architecture, method, kind, more):
    # On some CPUs, plain bitsandbytes is wrong for narrower layers.
    original, base = tiny_model(tmp_path / "original", architecture, hidden_size=64), tmp_path / "base"
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, **more)
    AutoModelForCausalLM.from_pretrained(original, quantization_config=settings, dtype=torch.bfloat16).save_pretrained(
        base
    )
    tiny_tokenizer().save_pretrained(base)
    run = trained(f"model.name={base}", f"method={method}", BOTH)
    facts, model = run.record["training"], assert_merges(run, 1e-5)
    assert facts["quantization"].startswith(kind) and tuple(facts["fast_paths"]) == FAST_PATHS
    assert facts["parameters"] - facts["trainable_parameters"] == model.num_parameters()
    in_peft = AutoPeftModelForCausalLM.from_pretrained(run.path / "adapter")
    for module in in_peft.modules():
        # On some CPUs bitsandbytes repacks its weights for inference, which fails on layers as narrow as these.
        module.support_avx512bf16_for_cpu = False
    assert loss_of(in_peft, base) == pytest.approx(run.record["eval_loss"]["after"], rel=1e-2)


def converted_by_mlx(original, base, **options):
    mlx_lm = pytest.importorskip("mlx_lm")
    mlx_lm.convert(str(original), str(base), quantize=True, q_group_size=32, q_bits=4, **options)
    return base


def test_mlx_layers_of_every_width_unpack_as_in_mlx(model_folder, tmp_path):
    mx = pytest.importorskip("mlx.core")
    widths = {"q_proj": 2, "k_proj": 3, "v_proj": 5, "o_proj": 6, "up_proj": 8}

    def settings(path, _):
        return {"group_size": 64 if "down" in path else 32, "bits": widths.get(path.rpartition(".")[2], 4)}

    base = converted_by_mlx(model_folder, tmp_path / "base", quant_predicate=settings)
    stored, arrays = (
        StoredTensors(base, json.loads((base / "config.json").read_text())),
        mx.load(str(base / "model.safetensors")),
    )
    assert len(stored.packed) == 16
    for name, parts in stored.packed.items():
        expected = mx.dequantize(
            *(arrays[each] for each in (name, *parts)), **settings(name.removesuffix(".weight"), None)
        )
        torch.testing.assert_close(stored.read(name), torch.tensor(expected.tolist()))


@pytest.mark.parametrize("is_multimodal", [False, True])
def test_mlx(trained, model_folder, tmp_path, is_multimodal):
    original = tiny_multimodal(tmp_path / "original", "gemma3") if is_multimodal else model_folder
    base = converted_by_mlx(original, tmp_path / "base")
    settings = f"model.name={base}", "device=mlx", "device.threads=null", "model.chat_template=chatml", BOTH
    run = trained(*settings, checked=["merged"])
    assert run.record["exports"]["adapter"]["check"]["status"] == ("not run" if is_multimodal else "passed")
    assert type(assert_merges(run, 1e-4)).__name__ == ("Gemma3ForCausalLM" if is_multimodal else "LlamaForCausalLM")


@pytest.mark.slow_variants
@pytest.mark.parametrize(("precision", "rel"), [("fp32", 1e-4), ("bf16", 1e-2)])
def test_qlora_on_mlx_merges_into_the_weights_that_it_trained_on(trained, tmp_path, capsys, precision, rel):
    pytest.importorskip("mlx_lm")
    # Layers for each group size, and one that is not quantized.
    base = tiny_model(tmp_path / "base", hidden_size=64, intermediate_size=96, head_dim=12)
    run = trained(f"model.name={base}", "device=mlx", "method=qlora", f"device.precision={precision}", BOTH)
    assert run.record["training"]["quantization"] == "4-bit affine (12 of 14 layers)"
    assert assert_merges(run, rel).dtype == {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
    if precision == "fp32":
        on_the_original = AutoPeftModelForCausalLM.from_pretrained(run.path / "adapter")
        assert loss_of(on_the_original, base) != pytest.approx(run.record["eval_loss"]["after"], rel=rel)
    assert main(["export", str(run.path), "device=cpu"]) == 2
    assert "4-bit format differs" in capsys.readouterr().err
