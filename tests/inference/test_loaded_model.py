"""A frozen model, described without any config, and its cache of blocks."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from ftpipe.data.prompt_format import PromptFormat
from ftpipe.data.sequences import Prompt, TokenSequence
from ftpipe.data.settings import DataSettings
from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.inference.loaded_model import LoadedModel
from ftpipe.inference.loader import ModelSpec
from ftpipe.models.files import find_model
from ftpipe.models.settings import ModelSettings
from ftpipe.pipeline.cache_store import Store
from ftpipe.training.generation_options import Sampling
from ftpipe.training.step_plan import FAST_PATHS
from tests.support import Recorder


@pytest.fixture
def frozen(model_folder, tmp_path):
    """Make a new LoadedModel on one shared cache."""

    def make(precision="fp32"):
        settings, reporter = ModelSettings(str(model_folder)), Recorder()
        store = Store(tmp_path / "cache", reporter)
        files = find_model(settings, store)
        spec = ModelSpec(
            name=settings.name,
            files=files,
            trust_remote_code=False,
            prompt_format=PromptFormat.from_model(files, settings, DataSettings(max_length=40)),
            device=Device("cpu", precision),
            settings=DeviceSettings(threads=1),
            store=store,
            reporter=reporter,
        )
        return LoadedModel(spec)

    return make


def sequences(how_many):
    random = np.random.default_rng(0)
    return [TokenSequence(random.integers(3, 300, 8 + at), np.arange(8 + at) > 3) for at in range(how_many)]


def test_log_probs_and_the_likeliest_tokens_are_those_of_transformers(frozen, model_folder):
    rows, plain = sequences(3), AutoModelForCausalLM.from_pretrained(model_folder)
    found = frozen().log_probs(rows, top_k=2)
    for at, row in enumerate(rows):
        ids = torch.from_numpy(row.ids)
        with torch.no_grad():
            table = plain(ids[None]).logits[0, 3:-1].log_softmax(-1)
        assert found[at].log_probs == pytest.approx(table.gather(1, ids[4:, None])[:, 0].numpy(), abs=1e-4)
        assert np.array_equal(np.sort(found[at].top_ids), np.sort(table.topk(2).indices.numpy()))


def test_a_row_is_computed_once_in_any_order_and_any_company(frozen, monkeypatch):
    rows = sequences(6)
    first = frozen().log_probs(rows[:4])
    longer = frozen().log_probs([*rows[::-1], rows[5]])
    assert (first.computed, longer.computed) == (4, 2)
    assert np.array_equal(longer[5].log_probs, first[0].log_probs)
    monkeypatch.setattr("ftpipe.inference.loader.open_backend", pytest.fail)
    assert frozen().log_probs(rows[2:5]).computed == 0


def test_more_prompts_generate_only_the_further_answers(frozen, monkeypatch):
    prompts, model = [Prompt.of(each.ids.tolist()) for each in sequences(5)], frozen()
    first, asked, generate = model.generate(prompts[:3], Sampling(4)), [], model.backend.generate
    monkeypatch.setattr(model.backend, "generate", lambda own, *rest: asked.append(own) or generate(own, *rest))
    longer = model.generate(prompts, Sampling(4))
    assert longer[:3] == first and asked == [prompts[3:]]
    assert [each.tokens for each in longer] == [each.tokens for each in model.stream(prompts, Sampling(4), [0] * 5)]


def test_choose_returns_the_label_with_the_highest_log_probability(frozen):
    model, prompt, labels = frozen(), sequences(1)[0].ids[:4].tolist(), [[7, 2], [90, 11, 2], [200, 2]]
    answered = [TokenSequence(np.array(prompt + each), np.arange(4 + len(each)) > 3) for each in labels]
    found = model.log_probs(answered)
    best = max(range(3), key=lambda at: found[at].log_probs.sum())
    assert model.generate([Prompt.of(prompt)], Sampling(choices=tuple(map(tuple, labels))))[0].tokens == labels[best]


def test_label_probabilities_are_those_of_transformers(frozen, model_folder):
    plain, labels = AutoModelForCausalLM.from_pretrained(model_folder), ((7, 2), (7, 11, 2), (200, 2))
    prompts = [each.ids.tolist() for each in sequences(3)]

    @torch.no_grad()
    def probability(prompt, label):
        table = plain(torch.tensor([[*prompt, *label]])).logits[0, len(prompt) - 1 : -1].softmax(-1)
        return table[range(len(label)), list(label)].prod().item()

    found = frozen().label_log_probs([*map(Prompt.of, prompts)], labels)
    expected = [[probability(prompt, label) for label in labels] for prompt in prompts]
    assert found == pytest.approx(np.log(expected), abs=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_self_check_waits_until_rows_are_scored_and_a_frozen_model_passes_it(frozen, precision):
    model = frozen(precision)
    backend = model.backend
    assert backend.execution.fast_paths == () and backend.info()["weights"] == precision
    model.log_probs(sequences(1))
    assert model.backend is backend and backend.execution.fast_paths == FAST_PATHS
    assert not any(each.any() for each in backend.parameters.values())
