"""Whole runs on a mixture of experts."""

import json
import re

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

from ftpipe.cli.main import main
from ftpipe.models.experts import Experts, active_experts
from ftpipe.pipeline.errors import InputError
from tests.families import family_model
from tests.models.every_family.shrinking import save_tiny, tiny_config

BOTH = "export.formats=[adapter,merged]"


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", ["method.rslora=true"]),
        ("llama4_text", ["method.targets=[experts,-layers.0]"]),
        ("deepseek_v3", ["method.targets=[down_proj]", "method.expert_rank=3"]),
    ],
)
def test_the_merged_model_is_what_peft_merges(pipeline, tmp_path, family, settings):
    base = family_model(tmp_path / "base", family)
    run = pipeline.run(f"model.name={base}", "train.lr=1e-2", BOTH, *settings)
    before = AutoModelForCausalLM.from_pretrained(base).state_dict()
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run.path / "adapter")
    expected = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(run.path / "merged").state_dict(), expected)
    assert any(weight.dim() == 3 and not weight.equal(before[name]) for name, weight in expected.items())


def test_qlora_is_planned_announced_and_merged_with_its_experts_in_4_bits(pipeline, tmp_path, capsys):
    base = family_model(tmp_path / "base", "qwen3_moe", hidden_size=64, head_dim=16, moe_intermediate_size=256)
    settings = f"model.name={base}", "method=qlora", "train.lr=1e-2", "train.router_loss=0.01", BOTH
    assert main(["plan", "--json", *pipeline.overrides(*settings)]) == 0
    plan = json.loads(capsys.readouterr().out)
    run = pipeline.run(*settings)
    facts, printed = run.record["training"], capsys.readouterr().err
    assert plan["trainable_parameters"] == facts["trainable_parameters"]
    narrow = facts["four_bit_parameters"]
    assert plan["memory"]["parts"]["weights"] == pytest.approx(0.53 * narrow + 4 * (facts["parameters"] - narrow), 0.01)
    # All but the embeddings, the head, the routers and the norms: 417,792 of 467,840.
    assert "nf4, double quantization weights (89.3% of them in 4 bits)" in printed
    assert "q_proj, k_proj, v_proj, o_proj, experts (rank 8 each) in layers 0-1" in printed
    assert all(
        each["check"]["kl"] < 1e-8 < 1e-3 < each["check"]["kl_learned"] for each in run.record["exports"].values()
    )
    assert "cannot load these experts in 4 bits" in printed
    assert "experts in 4 bits" in (run.path / "adapter/README.md").read_text()
    # A perfect balance gives the number of active experts.
    assert all(2 <= line["router_loss"] < 3 for line in run.metrics)


def test_frozen_experts_are_named(pipeline, tmp_path, capsys):
    pipeline.run(f"model.name={family_model(tmp_path / 'base', 'qwen3_moe')}", "method=dora", "until=train")
    assert "routed experts get no adapter: peft has no DoRA" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_a_router_loss_that_the_model_does_not_have_is_refused_before_any_work(pipeline, tmp_path, family):
    with pytest.raises(InputError, match=r"train\.router_loss has no effect"):
        pipeline.run(f"model.name={family_model(tmp_path / 'base', family)}", "train.router_loss=0.01")
    assert not (pipeline.folder / "runs").exists()


@pytest.mark.slow_variants
@pytest.mark.parametrize("family", ["llama4_text", "llama4", "jetmoe", "dbrx"])
def test_the_router_loss_reaches_routers_wherever_a_family_keeps_them(pipeline, tmp_path, family):
    base = save_tiny(tmp_path / "base", family)
    run = pipeline.run(f"model.name={base}", "train.router_loss=0.01", "train.max_steps=1", "until=train")
    active = active_experts(AutoConfig.from_pretrained(base).get_text_config().to_dict())
    assert active <= run.metrics[0]["router_loss"] < 2 * active


@pytest.mark.parametrize("family", [pytest.param("jamba", id="reads a weight"), pytest.param("zamba2", id="tied")])
def test_qlora_quantizes_as_transformers_does(pipeline, tmp_path, family):
    base = save_tiny(tmp_path / "base", family)
    run = pipeline.run(f"model.name={base}", "method=qlora", "train.max_steps=1", BOTH)
    assert [each["check"]["status"] for each in run.record["exports"].values()] == ["passed"] * 2


def test_a_model_that_takes_no_4_bit_weights_is_pointed_to_lora(pipeline, tmp_path):
    with pytest.raises(InputError, match="try method=lora"):
        pipeline.run(f"model.name={save_tiny(tmp_path / 'base', 'mamba')}", "method=qlora")


def test_osft_leaves_a_router_with_a_class_of_its_own_whole(pipeline, tmp_path, capsys):
    settings = f"model.name={family_model(tmp_path / 'base', 'llama4_text')}", "method=osft", "train.max_steps=1"
    assert main(["plan", "--json", *pipeline.overrides(*settings)]) == 0
    planned = json.loads(capsys.readouterr().out)["trainable_parameters"]
    assert pipeline.run(*settings, "until=train").record["training"]["trainable_parameters"] == planned


def test_experts_that_train_in_full_are_not_called_frozen(pipeline, tmp_path, capsys):
    base = family_model(tmp_path / "base", "qwen3_moe")
    pipeline.run(f"model.name={base}", "method.modules_to_save=[experts]", "train.max_steps=1", "until=train")
    assert not re.search("frozen|get no adapter", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("family", "settings", "routers"),
    [
        ("moshi", {}, set()),
        ("qwen2_moe", {}, {"shared_expert_gate"}),
        ("gemma4_text", {"enable_moe_block": True, "top_k_experts": 2, "moe_intermediate_size": 16}, {"proj"}),
    ],
)
def test_other_gates_are_not_taken_for_routers(family, settings, routers):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny_config(family, **settings))
    assert {name.rpartition(".")[2] for name in Experts.of(model).routers} == routers
