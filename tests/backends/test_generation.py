"""The generator against plain transformers and peft: greedy answers, samples, log-probabilities and choices."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ftpipe.backends.decoding import AnswerState, ConstrainedDecoder, TokenSampler
from ftpipe.backends.torch.packed_layout import DecodeLayout
from ftpipe.data.sequences import Prompt
from ftpipe.training.generation_options import Sampling, shares_of
from tests.backends.loaded import ARCHITECTURES, load
from tests.families import FAMILIES, family_model
from tests.generating import CHOICES, assert_likeliest, assert_plain, prompts
from tests.planning import completions, greedy
from tests.support import tiny_model

WITH_OWN_CACHES = {"lfm2", "falcon_h1", "nemotron_h", "granitemoehybrid"}


def plain_model(backend, folder):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    backend.save_adapter(folder / "adapter")
    base = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    model = PeftModel.from_pretrained(base, folder / "adapter").eval()
    return torch.no_grad()(lambda ids, at: model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, list(at)])


@pytest.mark.parametrize("name", {**ARCHITECTURES, **FAMILIES})
def test_every_family_answers_as_its_plain_model(tmp_path, name):
    folder = family_model(tmp_path, name) if name in FAMILIES else tiny_model(tmp_path, name, **ARCHITECTURES[name])
    backend = load(folder, foreign=True, trains=False)
    assert bool(backend.check_generation(100)) == (name in WITH_OWN_CACHES)
    plain = plain_model(backend, folder)
    # With a prefix that is held apart, and with one that is too short for that.
    for asked in (prompts()[2:6], [each[50:] for each in prompts()[:3]]):
        assert_plain(asked, completions(backend, asked, 4, at_once=3), plain)


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    "options",
    [{"method": {"name": name}} for name in ("dora", "qlora", "full", "osft")]
    + [{"static_shapes": True}, {"fast_paths": False}, {"max_tokens": 16}],
    ids=str,
)
@pytest.mark.parametrize("has_room", [True, False])
def test_every_method_and_setting_answers_as_its_logits_say(tmp_path, monkeypatch, options, has_room):
    monkeypatch.setattr("ftpipe.backends.torch.generation.inference_layers._SHARE_FOR_A_COPY", has_room)
    backend = load(tiny_model(tmp_path, hidden_size=64, attention_bias=True), **options)
    way, reason = backend._generator.strategy_for(100)
    assert (way.has_slots, way.has_inference_layers, reason) == (*[options.get("fast_paths", True)] * 2, "")
    assert_plain(prompts(), completions(backend, prompts(), 5, at_once=3), backend.logits)


def test_long_answers_outgrow_the_first_cache_and_end_with_the_context(tmp_path):
    backend = load(tiny_model(tmp_path, "gpt2", max_position_embeddings=150))
    asked = [[5, 6], list(range(10, 140))]
    answers = completions(backend, asked, 100)
    assert [len(each.tokens) for each in answers] == [100, 20]
    assert_plain(asked, answers, backend.logits)


@pytest.mark.parametrize("fast", [True, False])
def test_a_sample_follows_from_its_seed_whatever_its_batch(model_folder, fast):
    backend, asked = load(model_folder, fast_paths=fast, stops=list(range(2, 60))), prompts() * 3
    together = completions(backend, asked, 12, range(len(asked)), temperature=0.7, at_once=5)
    assert len({tuple(each.tokens) for each in together}) > 16 and len({len(each.tokens) for each in together}) > 4
    assert_plain(asked, together, backend.logits, temperature=0.7)
    for at in (0, 9, 20):
        assert greedy(backend, [asked[at]], 12, seeds=[at], temperature=0.7) == [together[at].tokens]


def test_slots_refill_and_shared_tokens_are_read_once(model_folder, monkeypatch):
    backend = load(model_folder, stops=list(range(2, 60)))
    backend.check_generation(100)
    root, passes = backend._loss_model, []
    usual = root.packed_logits
    monkeypatch.setattr(root, "packed_logits", lambda *args: passes.append(args[:2]) or usual(*args))
    system = list(range(100, 170))
    asked = [[*system, *own] for own in ([70, 71, 72], [80, 81]) for _ in range(12)]
    answers = greedy(backend, asked, 20, seeds=range(24), temperature=1.0, at_once=4)
    steps = [len(tokens) for tokens, layout in passes if isinstance(layout, DecodeLayout)]
    assert sum(len(tokens) for tokens, _ in passes) - sum(steps) == len(system) + 5
    assert sum(steps) == sum(len(each) - 1 for each in answers) and steps == sorted(steps, reverse=True)


def test_new_weights_give_new_answers(model_folder, tmp_path):
    from tests.backends.loaded import sequences
    from tests.planning import sft_plan

    backend = load(model_folder)
    backend.save(tmp_path)
    before = completions(backend, prompts(), 3)
    backend.compute_gradients(sft_plan(sequences(), backend.execution), 0, lambda share: None)
    backend.apply_gradients(0.1)
    assert_plain(prompts(), after := completions(backend, prompts(), 3), backend.logits)
    backend.restore(tmp_path)
    assert after != before == completions(backend, prompts(), 3)


def test_a_wrong_cache_is_caught_and_the_answers_stay_right(tmp_path, monkeypatch):
    usual = DecodeLayout._mask
    monkeypatch.setattr(DecodeLayout, "_mask", lambda step, window, chunk, dtype: usual(step, None, chunk, dtype))
    backend = load(tiny_model(tmp_path, "mistral", sliding_window=40))
    assert backend.check_generation(30) == "" and "differ from the plain model's" in backend.check_generation(90)
    assert_plain(prompts(), completions(backend, prompts(), 8), backend.logits)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_text", "lfm2"])
def test_the_choice_is_the_likeliest_label(tmp_path, name):
    backend = load(family_model(tmp_path, name, initializer_range=0.3), trains=False)
    assert_likeliest(prompts(), completions(backend, prompts(), 1, choices=CHOICES, at_once=3), backend.logits)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sets(st.lists(st.integers(1, 4), max_size=4).map(tuple), min_size=1), st.integers(0, 999))
def test_pruning_never_loses_the_best_choice(labels, seed):
    def log_probs(path):
        return torch.tensor(np.random.default_rng([seed, *path]).normal(size=5) * 2).log_softmax(0)

    choices = [(*label, 0) for label in labels]
    chooser, answer, path = ConstrainedDecoder(torch, torch.tensor, choices), AnswerState(Prompt(()), 0, 9), []
    while chooser.advance(log_probs(path)[None], [answer]) or not answer.is_done:
        path, answer.restarts = [*([] if answer.restarts else path), answer.token], False
    best = max(choices, key=lambda each: sum(log_probs(each[:at])[token] for at, token in enumerate(each)))
    assert tuple(answer.completion.tokens) == best


def test_samples_have_the_models_distribution():
    logits = torch.linspace(0, 3, 37).roll(11)
    answers = [AnswerState(Prompt(()), seed, 1) for seed in range(6000)]
    TokenSampler(torch, torch.tensor, 0.8, []).advance(logits.expand(len(answers), -1), answers)
    seen, expected = np.bincount([each.token for each in answers], minlength=37), 6000 * (logits / 0.8).softmax(0)
    # The 99.9% quantile of chi-squared with 36 degrees of freedom.
    assert ((seen - expected.numpy()) ** 2 / expected.numpy()).sum() < 68


def test_ranks_get_equal_shares_and_a_prompts_samples_stay_together():
    asked = [[1], [2, 2], [1], [3], [2, 2], [4, 4, 4]]
    assert sorted(map(sorted, shares_of(list(map(Prompt.of, asked)), 2))) == [[0, 2, 5], [1, 3, 4]]
    assert Sampling(choices=CHOICES).longest == 4
