"""Bases in FP8 or MXFP4 train and merge exactly as the plain model that holds the same values."""

import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from ftpipe import InputError
from ftpipe.cli.main import main
from ftpipe.models.files import find_model
from ftpipe.models.parameter_counts import ModelStats
from ftpipe.models.settings import ModelSettings
from ftpipe.pipeline.cache_store import Store
from ftpipe.weights.dequantize import StoredTensors
from tests.exporters.measuring import BOTH, loaded
from tests.families import family_model

FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
# Sizes of 16, 32 and 64 then end in a short block, though the number of blocks divides them.
BLOCK = [24, 20]
BY_BLOCK = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
BY_TENSOR = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
BY_ROW = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}},
}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}


def in_fp8(weight, rows, columns):
    """Return the codes, their scales, and the values that they stand for."""
    starts = range(0, len(weight), rows), range(0, weight.shape[1], columns)
    codes, values = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    scales = torch.empty(*map(len, starts))
    for top, left in itertools.product(*starts):
        block = slice(top, top + rows), slice(left, left + columns)
        scales[top // rows, left // columns] = scale = weight[block].abs().max() / 448
        codes[block] = (weight[block] / scale).to(codes.dtype)
        values[block] = codes[block].float() * scale
    return codes, scales, values


def stored(name, weight, settings):
    """Return a weight's tensors as they are published, and its values."""
    if settings is MXFP4:
        if not name.endswith("_proj"):
            return {name: weight}, weight
        experts, inputs, outputs = weight.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-6, -3, codes.shape[:-1])
        values = (torch.tensor(FP4)[codes] * 2.0 ** exponents[..., None]).flatten(2).transpose(1, 2).contiguous()
        parts = {"blocks": codes[..., 0::2] + 16 * codes[..., 1::2], "scales": exponents + 127}
        return {f"{name}_{part}": each.to(torch.uint8) for part, each in parts.items()}, values
    if not name.endswith("_proj.weight"):
        return {name: weight}, weight
    layer = name.removesuffix(".weight")
    if settings is BY_BLOCK:
        codes, scales, values = in_fp8(weight, *BLOCK)
        return {name: codes, f"{name}_scale_inv": scales}, values
    if settings is BY_ROW:
        codes, scales, values = in_fp8(weight, 1, weight.shape[1])
        return {name: codes, f"{name}_scale": scales, f"{layer}.input_scale": torch.ones(1)}, values
    codes, scales, values = in_fp8(weight, *weight.shape)
    return {name: codes, f"{name}_scale_inv": scales.reshape(()), f"{layer}.activation_scale": torch.ones(())}, values


def twins(folder, family, settings):
    """Return a quantized base, and a plain one with its values."""
    plain = family_model(folder / "plain", family)
    base = shutil.copytree(plain, folder / "quantized")
    torch.manual_seed(0)
    both = {name: stored(name, each, settings) for name, each in load_file(plain / "model.safetensors").items()}
    published = {name: each for parts, _ in both.values() for name, each in parts.items()}
    assert len(published) > len(both)
    save_file(published, base / "model.safetensors", {"format": "pt"})
    save_file({name: values.clone() for name, (_, values) in both.items()}, plain / "values", {"format": "pt"})
    (plain / "values").replace(plain / "model.safetensors")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))
    return base, plain


def tensors_of(folder):
    return StoredTensors(folder, json.loads((folder / "config.json").read_text()))


@pytest.mark.parametrize("settings", [BY_BLOCK, BY_TENSOR, BY_ROW, MXFP4], ids=["block", "tensor", "row", "mxfp4"])
def test_each_tensor_is_read_as_its_values(tmp_path, settings):
    base, plain = twins(tmp_path, "gpt_oss" if settings is MXFP4 else "qwen3_moe", settings)
    tensors, expected = tensors_of(base), load_file(plain / "model.safetensors")
    assert tensors.shapes == {name: each.shape for name, each in expected.items()}
    assert all(torch.equal(tensors.read(name).float(), each) for name, each in expected.items())


@pytest.mark.parametrize(("family", "settings"), [("qwen3_moe", BY_BLOCK), ("gpt_oss", MXFP4)])
def test_the_size_of_the_download_is_known_from_the_config(tmp_path, recorder, family, settings):
    base = twins(tmp_path, family, settings)[0]
    stats = ModelStats.of(find_model(ModelSettings(str(base)), Store(tmp_path / "cache", recorder)), False)
    size = sum(each.nbytes for each in load_file(base / "model.safetensors").values())
    assert stats.file_bytes == pytest.approx(size, rel=0.01)


def test_mxfp4_is_read_as_transformers_reads_it(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    base, name = twins(tmp_path, "gpt_oss", MXFP4)[0], "model.layers.0.mlp.experts.gate_up_proj"
    files = load_file(base / "model.safetensors")
    expected = convert_moe_packed_tensors(files[f"{name}_blocks"], files[f"{name}_scales"])
    assert torch.equal(tensors_of(base).read(name), expected)


def test_stacked_fp8_experts_and_fp4_ones_among_fp8_weights(tmp_path):
    parts = [in_fp8(torch.randn(32, 64), *BLOCK) for _ in range(3)]
    codes, scales, values = (torch.stack(each) for each in zip(*parts, strict=True))
    files = {"experts.down_proj": codes, "experts.down_proj_scale_inv": scales}
    files["experts.down_proj_activation_scale"] = torch.ones(3)
    files["w1.weight"] = torch.tensor([[0x21] * 16 + [0x7F] * 16], dtype=torch.int8)
    files["w1.scale"] = torch.tensor([[127, 126]], dtype=torch.uint8)
    save_file(files, tmp_path / "model.safetensors")
    tensors = StoredTensors(tmp_path, {"quantization_config": BY_BLOCK})
    assert tensors.shapes == {"experts.down_proj": (3, 32, 64), "w1.weight": (1, 64)}
    assert torch.equal(tensors.read("experts.down_proj"), values)
    assert tensors.read("w1.weight").tolist() == [[0.5, 1] * 16 + [-3, 3] * 16]


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    ("family", "settings", "method"),
    [
        ("qwen3_moe", BY_BLOCK, "lora"),
        ("ministral3", BY_TENSOR, "full"),
        ("qwen3", BY_ROW, "qlora"),
        ("gpt_oss", MXFP4, "qlora"),
    ],
)
def test_a_run_equals_that_on_the_plain_twin(trained, pipeline, tmp_path, capsys, family, settings, method):
    base, plain = twins(tmp_path, family, settings)
    usual = f"method={method}", "train.max_steps=2", BOTH if method != "full" else "export.formats=[merged]"
    run, twin = (trained(f"model.name={each}", *usual, f"output={each.name}-run") for each in (base, plain))
    assert run.losses == pytest.approx(twin.losses, rel=1e-6)
    for fact in ("quantization", "parameters", "trainable_parameters", "fast_paths"):
        assert run.record["training"][fact] == twin.record["training"][fact]
    assert "quantization" not in (run.path / "merged/config.json").read_text()
    merged, expected = (loaded(AutoModelForCausalLM, each.path / "merged").state_dict() for each in (run, twin))
    torch.testing.assert_close(merged, expected)

    plans = []
    for each in (base, plain):
        capsys.readouterr()
        assert main(["plan", "--json", *pipeline.overrides(f"model.name={each}", *usual)]) == 0
        plan = json.loads(capsys.readouterr().out)
        plans.append([plan["parameters"], plan["trainable_parameters"], plan["memory"]["parts"]["weights"]])
    assert plans[0] == plans[1]


@pytest.mark.parametrize(("scales", "fault"), [(None, "has no scales"), (torch.ones(5, 3), r"its scales \[5, 3\]")])
def test_scales_that_are_missing_or_do_not_fit_are_refused(pipeline, tmp_path, scales, fault):
    base, name = twins(tmp_path, "qwen3", BY_BLOCK)[0], "model.layers.1.mlp.up_proj.weight"
    files = {**load_file(base / "model.safetensors"), f"{name}_scale_inv": scales}
    save_file({key: each.clone() for key, each in files.items() if each is not None}, base / "model.safetensors")
    with pytest.raises(InputError, match=f"cannot be dequantized: {name} .*{fault}"):
        pipeline.run(f"model.name={base}")
