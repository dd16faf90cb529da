"""Whole runs on a mixture of experts."""

import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from ftpipe.cli.main import main
from ftpipe.pipeline.errors import InputError
from tests.families import family_model

BOTH = "export.formats=[adapter,merged]"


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
