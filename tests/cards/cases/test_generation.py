"""The generator on the card gives the answers that the CPU's logits say."""

import pytest

from tests.backends.loaded import load
from tests.families import family_model
from tests.generating import CHOICES, assert_likeliest, assert_plain, prompts
from tests.planning import completions

TOLERANCE = {"fp32": 2e-3, "bf16": 0.15, "fp16": 0.03}


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("qwen3", "lora"),
        *(pytest.param("qwen3", each, marks=pytest.mark.thorough) for each in ("qlora", "dora", "full")),
        *(pytest.param(each, "lora", marks=pytest.mark.thorough) for each in ("gemma4_text", "qwen3_5_text", "lfm2")),
    ],
)
def test_answers_samples_and_choices_are_the_cpus(card, tmp_path, name, method):
    folder, tolerance = family_model(tmp_path, name, hidden_size=64), TOLERANCE[card.precision]
    backend = load(folder, {"name": method}, (card.kind, card.precision), trains=False)
    needs_own_cache = name == "lfm2" or (name == "qwen3_5_text" and card.kind == "hpu")
    assert bool(backend.check_generation(200)) == needs_own_cache
    logits, asked = load(folder, {"name": method}, trains=False).logits, prompts()[2:5]
    assert_plain(asked, completions(backend, asked, 3, at_once=2), logits, tolerance=tolerance)
    short = [each[60:] for each in asked]
    assert_plain(short, completions(backend, short, 2, range(3), temperature=1.0), logits, 1.0, tolerance)
    assert_likeliest(asked[:1], completions(backend, asked[:1], 1, choices=CHOICES), logits, 3 * tolerance)
