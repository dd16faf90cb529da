from pathlib import Path

import pytest

from ftpipe import InputError
from ftpipe.backends.compatibility import check_base
from ftpipe.backends.settings import EngineSettings
from ftpipe.hardware.devices import DEVICES
from ftpipe.methods.settings import MethodSettings
from ftpipe.models.files import ModelFiles


def bitsandbytes(**more):
    return {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True, **more}}


def mlx(**more):
    settings = {"bits": 4, "group_size": 64, **more}
    return {"quantization": settings, "quantization_config": settings}


NF4 = bitsandbytes(bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
FP4 = bitsandbytes(bnb_4bit_quant_type="fp4")


def check(config, device="cpu", method="lora", double_quant=True):
    model = ModelFiles("org/tiny", "commit", Path("absent"), {"model_type": "llama", **config}, "", None)
    check_base(model, DEVICES[device], MethodSettings(method, double_quant=double_quant), EngineSettings())


@pytest.mark.parametrize(
    ("config", "accepted", "refused", "message"),
    [
        (NF4, {"method": "dora"}, {"method": "full"}, "method=full cannot change"),
        (mlx(), {"device": "mlx"}, {"device": "mlx", "method": "osft"}, "method=osft cannot change"),
        (mlx(router={"bits": 8, "group_size": 64}), {"device": "mlx"}, {}, "needs device=mlx"),
        (NF4, {"device": "hpu"}, {"device": "mlx"}, "MLX cannot read"),
        (FP4, {"device": "cuda", "double_quant": False}, {"device": "hpu"}, "reads only NF4"),
        (NF4, {"method": "qlora"}, {"method": "qlora", "double_quant": False}, "double_quant=false has no effect"),
    ],
)
def test_a_4_bit_base_needs_a_run_that_suits_it(config, accepted, refused, message):
    check(config, **accepted)
    check({"quantization_config": None}, **refused)
    with pytest.raises(InputError, match=message):
        check(config, **refused)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        *(
            ({"quantization_config": {"quant_method": name, "bits": 4, "group_size": 128}}, name)
            for name in ("gptq", "awq", "compressed-tensors")
        ),
        ({"text_config": {"quantization_config": {"quant_method": "awq"}}}, "awq"),
        (bitsandbytes(load_in_4bit=False, load_in_8bit=True), "8-bit bitsandbytes"),
        (mlx(bits=8), "8-bit MLX"),
        (mlx(mode="mxfp4"), "4-bit MLX .mxfp4"),
    ],
)
def test_other_formats_are_refused_by_name(config, name):
    for device in ("cpu", "mlx"):
        with pytest.raises(InputError, match=f"already quantized, as {name}"):
            check(config, device)


@pytest.mark.parametrize("name", ["fp8", "mxfp4"])
def test_a_base_that_is_dequantized_takes_any_method_on_torch(name):
    config = {"quantization_config": {"quant_method": name}}
    for method in ("lora", "qlora", "full", "osft"):
        check(config, method=method)
    with pytest.raises(InputError, match=f"already quantized, as {name}, and MLX cannot read"):
        check(config, "mlx")


@pytest.mark.parametrize(
    "change",
    [
        {"config_groups": {"all": {"weights": {"type": "int", "num_bits": 8}}}},
        {"config_groups": {"all": {"weights": {"type": "float", "num_bits": 4}}}},
        {"sparsity_config": {"format": "sparse-24-bitmask"}},
        {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
    ],
)
def test_of_compressed_tensors_only_plain_fp8_is_taken(change):
    groups = {"all": {"weights": {"type": "float", "num_bits": 8}}}
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    check({"quantization_config": settings})
    with pytest.raises(InputError, match="already quantized, as compressed-tensors"):
        check({"quantization_config": settings | change})
