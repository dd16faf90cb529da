"""The model card."""

import pytest
import yaml
from huggingface_hub import ModelCard

from ftpipe import InputError
from ftpipe.reports.model_card import model_card
from tests.exporters.measuring import BOTH


def recipe_in(card):
    fence, _, rest = card[card.index("\n```") + 1 :].partition("yaml\n")
    assert rest.partition("\n## Usage\n")[0].count(fence) == 1
    return rest.partition(fence)[0]


def test_the_card_tells_the_run_and_its_recipe_trains_the_same_model(pipeline):
    system = "```\n<script>{{ x }}</script>\n---\n# é \\${price}"
    (pipeline.folder / "mine.yaml").write_text(yaml.safe_dump({"data": {"system": system}}))
    run = pipeline.run("+recipe=mine.yaml", "method=dora", "method.rank=4", "seed=5", BOTH)
    for name, library in (("adapter", "peft"), ("merged", "transformers")):
        card = ModelCard.load(run.path / name / "README.md")
        assert (card.data.library_name, card.data.base_model) == (library, None)
        assert run.record["data_fingerprint"][0] in card.text and run.record["model"]["digest"] in card.text
        assert f"{run.record['eval_loss']['after']:.4f} after" in card.text and "`merged`: passed" in card.text
        assert str(pipeline.model.parent) not in card.content and str(pipeline.folder) not in card.content
    assert "<script>" not in card.content
    (pipeline.folder / "from_card.yaml").write_text(recipe_in(card.text))
    (pipeline.folder / pipeline.model.name).symlink_to(pipeline.model)
    pipeline.base = ["device=cpu", "device.precision=fp32", "device.threads=1"]
    with pytest.raises(InputError, match=r"data\.system"):
        pipeline.run("+recipe=from_card.yaml")
    again = pipeline.run("+recipe=from_card.yaml", f"data.system={system}")
    assert again.record["train_key"] == run.record["train_key"]


ON_THE_HUB = {"name": "owner/base", "revision": "c0ffee"}
RECIPE = {"method.name": "lora", "objective.name": "dpo"}
RECORD = {"model": ON_THE_HUB, "device": "cpu", "precision": "fp32", "exports": {}}


@pytest.mark.parametrize(("kind", "relation"), [("adapter", "adapter"), ("merged", "finetune"), ("gguf", "finetune")])
def test_the_metadata_tells_a_hub_base_and_the_objective(kind, relation):
    card = ModelCard(model_card(kind, RECIPE, RECORD, 1))
    assert (card.data.base_model, card.data.base_model_relation) == ("owner/base", relation)
    assert "dpo" in card.data.tags and "Objective: dpo" in card.text and "c0ffee" in card.text
    assert "Lineage" not in card.text


def test_the_lineage_and_this_steps_evaluations_are_told_without_local_folders():
    local = {"name": "/home/me/first/merged", "revision": None}
    usual = {"train_key": "abc123", "method": "full", "objective": "sft", "steps": 1200}
    lineage = [
        {**usual, "relation": "chained", "run": "first", "model": ON_THE_HUB, "recipe": {"train.lr": 0.5}},
        {
            **usual,
            "relation": "continued",
            "run": "a`<b>",
            "model": local,
            "recipe": {"data": {"path": ["/home/me/x"]}},
        },
    ]
    scores = {"base": {"loss": 2.0, "score": 0.25}, "tuned": {"loss": 1.0, "score": 0.75}, "metric": "exact match"}
    scores |= {"rows": 4, "in_card": True}
    evaluations = [{**scores, "step": step, "data": f"/home/Doe, Jo/at{step}.jsonl"} for step in (1, 2)]
    record = {**RECORD, "model": local, "lineage": lineage, "evaluations": evaluations}
    card = ModelCard(model_card("merged", RECIPE, record, 2))
    own, first, second = card.text.split("### ")
    assert "`at2.jsonl` (4 rows)" in own and "25.0% before, 75.0% after" in own and "at1" not in own
    assert first.startswith("1. `first`") and "1,200 steps" in first and "c0ffee" in first and "run's base" in first
    assert second.startswith("2. `` a`<b> ``") and "continued" in second and "/home" not in card.content
    assert "Doe" not in card.content
    assert yaml.safe_load(recipe_in(first)) == {"train": {"lr": 0.5}}
    assert yaml.safe_load(recipe_in(second)) == {"data": {"path": ["./x"]}}
    # An adapter for a local model does not fit that model's ancestor.
    assert (card.data.base_model, ModelCard(model_card("adapter", RECIPE, record, 2)).data.base_model) == (
        "owner/base",
        None,
    )
