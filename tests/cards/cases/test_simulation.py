"""The simulated card fails where a real one would. Without these, the other cases would show nothing."""

import json
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import torch
from transformers import AutoModelForCausalLM

from ftpipe.backends.torch.fused_lora import gated_mlp
from ftpipe.backends.torch.kernels import Kernels
from ftpipe.models.loading import explain_model_failures
from ftpipe.pipeline.errors import InputError
from tests.backends.loaded import load
from tests.support import tiny_model

pytestmark = pytest.mark.needs("simulated")
# As it is before transformers finds a Gaudi, and replaces it.
COMPILE = torch.compile


def test_a_tensor_left_on_the_host(card, faults):
    on_card = torch.ones(3, device=card.kind, requires_grad=True)
    assert (on_card * torch.tensor(2.0))[torch.tensor([0])].device == torch.device(card.kind, 0)
    for wrong in (lambda: on_card + torch.ones(3), lambda: on_card.index_select(0, torch.tensor([0]))):
        with pytest.raises(RuntimeError, match="same device"):
            wrong()
    with pytest.raises(TypeError, match="numpy"):
        on_card.detach().numpy()
    on_card.register_hook(lambda grad: grad * torch.ones(3))
    with pytest.raises(RuntimeError, match="same device"):
        on_card.sum().backward()
    assert len(faults().splitlines()) == 4


def test_an_operator_that_the_card_lacks(card, faults):
    matrix, ends = torch.ones(8, 8, device=card.kind), torch.tensor([0, 8], dtype=torch.int32, device=card.kind)
    heads = matrix[:, None].half()

    def flash():
        return torch.ops.aten._flash_attention_forward(heads, heads, heads, ends, ends, 8, 8, 0.0, True, False, scale=1)

    if card.kind == "hpu":
        lacking = [flash, matrix.svd, matrix.double().sum, lambda: torch.Generator("hpu"), COMPILE(matrix.abs)]
    elif card.precision == "fp16":
        lacking = [flash, lambda: matrix.bfloat16() @ matrix.bfloat16()]
    else:
        lacking = [lambda: matrix.to("hpu")]
        assert flash()[0].shape == heads.shape
    for attempt in lacking:
        with pytest.raises(RuntimeError):
            attempt()
        assert faults()


@pytest.mark.needs("hpu")
def test_transformers_defaults_load_no_model_on_an_hpu(model_folder, as_users_start):
    with pytest.raises(ValueError, match="Unsupported device type 'hpu'"):
        AutoModelForCausalLM.from_pretrained(model_folder, device_map={"": torch.device("hpu", 0)})


@pytest.mark.needs("cuda")
def test_transformers_defaults_ask_the_hub_for_kernels(model_folder, as_users_start, faults, monkeypatch, tmp_path):
    monkeypatch.setenv("KERNELS_CACHE", str(tmp_path))

    def load_as_transformers_would():
        with pytest.raises(InputError) as refusal, explain_model_failures("the model"):
            AutoModelForCausalLM.from_pretrained(model_folder, device_map={"": torch.device("cuda", 0)})
        return refusal.value

    refusal = load_as_transformers_would()
    assert "a request to" in faults()
    # The error names trust_remote_code, and trusting the model would not help.
    assert "trust_remote_code" in str(refusal.__cause__) and "model.trust_remote_code" not in str(refusal)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "local cache" in str(load_as_transformers_would().__cause__)


@pytest.mark.needs("cuda", "bf16")
def test_importing_bitsandbytes_asks_the_hub(as_users_start, faults):
    subprocess.run([sys.executable, "-c", "import bitsandbytes"], check=True, capture_output=True)
    assert "a request to" in faults()


@pytest.mark.needs("cuda", "bf16")
@pytest.mark.parametrize("attention", ["flash_attention_2", "kernels-community/flash-attn2"])
def test_a_models_config_cannot_ask_for_a_kernel(runs, model_folder, attention, as_users_start):
    folder = shutil.copytree(model_folder, runs.pipeline.folder / "asking")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "attn_implementation": attention}))
    assert load(folder, device=("cuda", "bf16")).model.config._attn_implementation == "sdpa"


@pytest.mark.needs("cuda", "bf16")
def test_rwkv_does_without_its_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.models.rwkv.modeling_rwkv.is_ninja_available", lambda: True)
    backend = load(tiny_model(tmp_path, "rwkv"), device=("cuda", "fp32"))
    assert backend.logits([1, 2, 3], [2]).shape == (1, backend.model.config.vocab_size)


def test_an_activation_that_runs_only_on_the_card_is_recognised(card, model_folder):
    mlp, shift = (
        load(model_folder, device=(card.kind, "fp32")).model.model.layers[0].mlp,
        torch.zeros(1, device=card.kind),
    )
    mlp.act_fn.forward = lambda inputs: torch.nn.functional.silu(inputs + shift)
    assert gated_mlp(mlp, lambda: torch.float32, Kernels()) is not None
