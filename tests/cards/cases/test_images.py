"""Images on the card teach what they teach on the CPU."""

import pytest

from tests.cards.cases.test_training import SETTINGS_OF, assert_learns_the_same
from tests.vision import FAMILIES, vision_model, write_conversations

CASES = [(family, vision) for family in FAMILIES for vision in ("frozen", "projector", "tower")]
ORDINARY = [("qwen3_vl", "projector"), ("gemma3", "frozen")]


@pytest.mark.needs("cuda")
@pytest.mark.parametrize(
    ("family", "vision"),
    [pytest.param(*each, marks=[] if each in ORDINARY else [pytest.mark.thorough]) for each in CASES],
)
def test_images_in_the_cards_precision(runs, card, workspace, family, vision):
    model, rows = vision_model(workspace / "vision", family), write_conversations(workspace)
    settings = f"model.name={model}", f"data.path={rows}", f"method.vision={vision}", "train.max_steps=2"
    # Gemma is refused fp16.
    precision = "fp32" if card.precision == "fp16" and family.startswith("gemma") else card.precision
    run = runs.on_card(*settings, "train.show_answers=2", f"device.precision={precision}", *SETTINGS_OF[precision])
    assert run.record["training"]["fast_paths"] == card.fast_paths
    assert_learns_the_same(run, runs.on_cpu(*settings))
