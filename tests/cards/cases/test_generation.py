"""The generator on the card gives the answers that the CPU's logits say."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ftpipe.backends.torch.generation.kv_cache import SlotCache
from tests.backends.loaded import load
from tests.families import family_model
from tests.generating import CHOICES, assert_likeliest, assert_plain, prompts
from tests.planning import completions
from tests.support import tiny_model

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
    # Stored in 16 bits, or the card would round the weights first and then pick other 4-bit codes than the CPU.
    # A simulated card unpacks with the CPU's kernel, which may be wrong for layers that are no multiple of 64 wide.
    stored = {"dtype": "bfloat16", "head_dim": 16, "intermediate_size": 64} if method == "qlora" else {}
    folder, tolerance = family_model(tmp_path, name, hidden_size=64, **stored), TOLERANCE[card.precision]
    backend = load(folder, {"name": method}, (card.kind, card.precision), trains=False)
    needs_own_cache = name == "lfm2" or (name == "qwen3_5_text" and card.kind == "hpu")
    assert bool(backend.check_generation(200)) == needs_own_cache
    logits, asked = load(folder, {"name": method}, trains=False).logits, prompts()[2:5]
    assert_plain(asked, completions(backend, asked, 3, at_once=2), logits, tolerance=tolerance)
    short = [each[60:] for each in asked]
    assert_plain(short, completions(backend, short, 2, range(3), temperature=1.0), logits, 1.0, tolerance)
    assert_likeliest(asked[:1], completions(backend, asked[:1], 1, choices=CHOICES), logits, 3 * tolerance)


class Operators(TorchDispatchMode):
    """Notes each operator that is no view, with its tensors' shapes and offsets. A Gaudi compiles a graph for each."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            tensors = [each for each in args if isinstance(each, torch.Tensor)]
            self.calls.append((operator, *((each.shape, each.storage_offset()) for each in tensors)))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("share", [0.25, 0])
def test_a_full_fine_tune_rounds_its_weights_once_if_the_copy_fits(card, model_folder, monkeypatch, share):
    monkeypatch.setattr("ftpipe.backends.torch.generation.inference_layers._SHARE_FOR_A_COPY", share)
    backend = load(model_folder, {"name": "full"}, (card.kind, card.precision), stops=(0,), trains=False)
    asked, tokens = [[5, 6, 7], [8, 9]], 4
    assert backend.check_generation(20) == ""
    backend._generator.forget_weights()
    with Operators() as seen:
        answers = completions(backend, asked, tokens)
    # Each of the two blocks has two weights of this shape.
    casts = [call for call in seen.calls if call[0] is torch.ops.aten._to_copy.default and call[1][0] == (128, 64)]
    assert len(casts) == 4 if share else len(casts) >= 4 * tokens
    logits = load(model_folder, {"name": "full"}, trains=False).logits
    assert_plain(asked, answers, logits, tolerance=TOLERANCE[card.precision])


@pytest.mark.needs("hpu", "simulated")
def test_a_new_token_is_written_without_copying_the_cache(model_folder):
    from tests.cards.simulated.operators import Counts

    backend = load(model_folder, device=("hpu", "fp32"), trains=False)
    assert backend.check_generation(20) == ""
    before = Counts.recopied_bytes
    completions(backend, [[5, 6, 7], [8, 9]], 4)
    assert Counts.recopied_bytes == before
    torch.zeros(8, 4, device="hpu")[torch.tensor([1], device="hpu")] = 1
    assert Counts.recopied_bytes == before + 8 * 4 * 4


@pytest.mark.needs("hpu")
def test_other_answers_fill_and_move_slots_with_the_same_graphs(tmp_path, monkeypatch):
    folder, stops = tiny_model(tmp_path, num_hidden_layers=1), range(2, 80)
    backend = load(folder, device=("hpu", "fp32"), stops=stops, trains=False)
    assert backend.check_generation(40) == ""
    seen, move, place, moves = Operators(), SlotCache.move, SlotCache.place, set()

    def noted_move(cache, source, target):
        moves.add((source, target, cache.lengths[source]))
        with seen:
            move(cache, source, target)

    def noted_place(*given):
        with seen:
            place(*given)

    monkeypatch.setattr(SlotCache, "move", noted_move)
    monkeypatch.setattr(SlotCache, "place", noted_place)
    graphs, logits = [], load(folder, trains=False).logits
    for count in (5, 8):
        asked = [list(range(100, 102 + at + count)) for at in range(count)]
        answers = completions(backend, asked, 8, range(count, 2 * count), temperature=1.0)
        assert_plain(asked, answers, logits, 1.0, TOLERANCE["fp32"])
        graphs.append((set(seen.calls), len(moves)))
    (first, first_moves), (both, all_moves) = graphs
    assert both == first and 0 < first_moves < all_moves - 2
