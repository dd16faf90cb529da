"""The families that people pick today are right, by the code that `make families` runs on all of them."""

import pytest

from ftpipe import InputError
from ftpipe.training.step_plan import CHUNKED_LOSS, FAST_PATHS, FUSED_LAYERS, PACKING
from tests.families import FAMILIES, WITH_EXPERTS, family_model
from tests.models.every_family.judging import REFUSED, RIGHT, Verdict, judge
from tests.models.every_family.shrinking import save_tiny
from tests.models.every_family.table import PAGE, write_table


@pytest.mark.slow_variants
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_whole_on_the_fast_paths_and_merges(workspace, family):
    verdict = judge(family_model(workspace / "model", family), workspace)
    assert (verdict.result, verdict.cause) == (RIGHT, "")
    assert verdict.adapts_experts is (True if family in WITH_EXPERTS else None)
    assert {PACKING, CHUNKED_LOSS, FUSED_LAYERS} <= {*verdict.fast_paths}


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        pytest.param("zamba", id="blocks share weights"),
        pytest.param("moshi", id="more embeddings than logits"),
        pytest.param("laguna", id="peft renames the adapter's tensors"),
        pytest.param("phimoe", id="its router draws lots"),
        pytest.param("xlstm", id="its cache fails"),
    ],
)
def test_what_the_sweep_once_found_stays_right(workspace, family):
    assert judge(save_tiny(workspace / "model", family), workspace).result == RIGHT


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [("bert", {}, "is not causal"), ("xmod", {"default_language": None}, "trial on plain text fails in modeling_xmod")],
)
def test_a_model_that_cannot_learn_from_text_is_refused_before_training(workspace, family, settings, cause):
    verdict = judge(save_tiny(workspace / "model", family, **settings), workspace)
    assert verdict.result == REFUSED and cause in verdict.cause


def test_in_16_bits_too_only_a_model_that_sees_its_labels_is_refused(pipeline, workspace):
    settings = "device.precision=bf16", "device.fast_paths=false", "train.max_steps=1", "until=train"
    pipeline.run(f"model.name={family_model(workspace / 'mixtral', 'mixtral')}", *settings)
    with pytest.raises(InputError, match="is not causal"):
        pipeline.run(f"model.name={save_tiny(workspace / 'bert', 'bert')}", *settings)


def test_adapted_layers_that_text_does_not_reach_are_named(pipeline, workspace, capsys):
    settings = f"model.name={save_tiny(workspace / 'model', 'bart')}", "train.max_steps=1", "until=train"
    idle = pipeline.run(*settings).record["training"]["layers_without_gradient"]
    assert len(idle) == 8 and all(".encoder_attn." in name for name in idle)
    assert "Text gives no gradient to 8 adapted layers" in "".join(capsys.readouterr())
    with pytest.raises(InputError, match="No adapted layer"):
        pipeline.run(*settings, "method.targets=[encoder_attn.q_proj]")


def test_the_table_groups_equal_results_and_the_docs_hold_no_wrong_one(tmp_path):
    page, right = tmp_path / "page.md", Verdict(RIGHT, "", True, list(FAST_PATHS))
    page.write_text(PAGE.read_text(encoding="utf-8"), encoding="utf-8")
    assert ", 0 wrong." in page.read_text(encoding="utf-8")
    write_table({"a": right, "b": right, "c": Verdict(REFUSED, "It is odd. Name another.")}, page)
    text = page.read_text(encoding="utf-8")
    assert "| adapted | all | `a`, `b` |" in text and "| refused | It is odd. | `c` |" in text and "`llama`" not in text
