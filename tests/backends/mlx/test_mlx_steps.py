import math

import numpy as np
import pytest
import torch

from ftpipe.training.backend import OutOfMemory
from ftpipe.training.step_plan import CHUNKED_LOSS
from tests.backends import loaded
from tests.backends.loaded import assert_same, check
from tests.backends.mlx.opened import answer, disturb, load, plain_answer, plain_model, rows, saved, step
from tests.generating import CHOICES, assert_likeliest, assert_plain, prompts
from tests.planning import completions, greedy
from tests.support import tiny_model

FULL = {"name": "full"}
TIED = {"tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("method", "config"),
    [
        ({}, TIED),
        ({"name": "dora", "rslora": True, "modules_to_save": ["lm_head", "norm"]}, {}),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, TIED),
        (FULL, TIED),
    ],
    ids=["lora", "dora", "saved embeddings", "full"],
)
def test_either_backend_goes_on_from_the_others_checkpoint(tmp_path, method, config):
    folder, train = tiny_model(tmp_path / "model", **config), {"weight_decay": 0.5, "max_grad_norm": 0.1}
    job = {"chat_token_ids": [0, 2, 384], "template_is_foreign": True}
    pair = [load(folder, method, kind=kind, train=train, job=job, fast_paths=False) for kind in ("mlx", "cpu")]
    for writer, reader in (pair, pair[::-1]):
        step(writer, rows(384), 1e-3)
        written = saved(writer, tmp_path)
        reader.restore(tmp_path)
        torch.testing.assert_close(saved(reader, tmp_path), written, atol=0, rtol=0)
        assert step(reader, rows(384), 1e-3) == pytest.approx(step(writer, rows(384), 1e-3), 1e-5)
        torch.testing.assert_close(saved(reader, tmp_path), saved(writer, tmp_path), atol=1e-5, rtol=1e-4)
    assert pair[0].token_rows == pair[1].token_rows
    assert pair[0].info()["trainable_parameters"] == pair[1].info()["trainable_parameters"]


@pytest.mark.parametrize("settings", [{"fast_paths": False}, {"max_tokens": 8, "gradient_checkpointing": True}])
def test_how_a_step_is_computed_changes_no_gradient(model_folder, settings):
    backend = load(model_folder, FULL, **settings)
    assert (CHUNKED_LOSS in backend.execution.fast_paths) == settings.get("fast_paths", True)
    assert_same(answer(backend, rows()), plain_answer(plain_model(model_folder), rows()))


def peak_bytes(backend, sequences):
    import mlx.core as mx

    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    return answer(backend, sequences), mx.get_peak_memory() - before


def test_chunks_of_logits_save_memory_and_change_no_gradient(tmp_path, monkeypatch):
    monkeypatch.setattr("ftpipe.backends.mlx.forward_backward._LOGITS_AT_ONCE", 1)
    monkeypatch.setattr("ftpipe.backends.mlx.forward_backward._FEWEST_POSITIONS", 16)
    folder = tiny_model(tmp_path, vocab_size=8192, hidden_size=8, **TIED)
    sequences = rows() * 8
    (chunked, low), (plain, high) = (peak_bytes(load(folder, FULL, fast_paths=on), sequences) for on in (True, False))
    assert_same(chunked, plain)
    assert low < high / 3


def test_gradient_checkpointing_saves_memory(tmp_path):
    folder, sequences = tiny_model(tmp_path, num_hidden_layers=12), rows() * 4
    low, high = (peak_bytes(load(folder, {"rank": 2}, gradient_checkpointing=on), sequences)[1] for on in (True, False))
    assert low < high / 2


def test_the_self_check_drops_a_chunked_loss_that_is_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "ftpipe.backends.mlx.forward_backward.logits_of", lambda model, hidden: model.vocabulary.head(hidden)
    )
    backend = load(tiny_model(tmp_path / "model", "granite", logits_scaling=4.0))
    before = saved(backend, tmp_path)
    assert "its loss on a probe" in check(backend)[CHUNKED_LOSS]
    assert backend.execution.fast_paths == ()
    torch.testing.assert_close(saved(backend, tmp_path), before, atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["lora", "qlora", "dora", "full"])
def test_16_bits_follow_fp32_and_keep_fp32_master_weights(model_folder, tmp_path, name, precision):
    backend, exact = (load(model_folder, {"name": name}, each) for each in (precision, "fp32"))
    assert check(backend) == {}
    scale = 1024.0 if precision == "fp16" else 1.0
    steps = np.array([[step(backend, rows(), 2e-3, loss_scale=scale), step(exact, rows(), 2e-3)] for _ in range(3)])
    np.testing.assert_allclose(steps[:, 0, 0], steps[:, 1, 0], rtol=0.01)
    np.testing.assert_allclose(steps[:, 0, 1], steps[:, 1, 1], rtol=0.05)
    assert steps[-1, 0, 0] < steps[0, 0, 0] - 0.1
    assert backend.info()["arithmetic"] == precision
    assert {each.dtype for each in saved(backend, tmp_path).values()} == {torch.float32}


def test_an_overflow_in_fp16_changes_nothing(model_folder, tmp_path):
    backend = load(model_folder, precision="fp16")
    disturb(backend, tmp_path)
    before = saved(backend, tmp_path)
    loss, norm = step(backend, rows(), 1e-2, loss_scale=2.0**30)
    assert math.isfinite(loss)
    assert not math.isfinite(norm)
    torch.testing.assert_close(saved(backend, tmp_path), before, atol=0, rtol=0)


def test_without_master_weights_steps_below_bf16s_spacing_still_add_up(model_folder, tmp_path):
    moves = []
    for master_weights in (True, False):
        backend = load(model_folder, FULL, "bf16", master_weights=master_weights)
        before = saved(backend, tmp_path)["lm_head.weight"].float()
        for _ in range(4):
            step(backend, rows(), 5e-5)
        after = saved(backend, tmp_path)
        # bf16's spacing there is about ten times the step, or more.
        moves.append((after["lm_head.weight"].float() - before)[before.bfloat16().abs() > 0.0625])
    assert {each.dtype for name, each in after.items() if not name.endswith(".step")} == {torch.bfloat16}
    assert moves[1] @ moves[0] / (moves[0] @ moves[0]) == pytest.approx(1, abs=0.1)


def test_a_failed_allocation_is_out_of_memory_and_leaves_the_backend_usable(model_folder, monkeypatch):
    def fail(*_):
        # Metal's wording. On Linux, MLX crashes where an allocation fails.
        raise RuntimeError("[metal::malloc] Attempting to allocate 68719476736 bytes")

    backend = load(model_folder, gradient_checkpointing=True)
    expected = answer(backend, rows())
    with monkeypatch.context() as patch:
        patch.setattr("ftpipe.backends.mlx.layers.Linear.product", fail)
        with pytest.raises(OutOfMemory):
            step(backend, rows(), 1e-2)
    assert_same(answer(backend, rows()), expected, 1e-6)


def test_generation_ends_with_the_stop_token(model_folder):
    prompts = [[5, 9, 11], [7]]
    answers = greedy(load(model_folder), prompts, 6)
    stop = answers[0][2]
    stopped = greedy(load(model_folder, job={"stop_token_ids": [stop]}), prompts, 6)
    assert list(map(len, answers)) == [6, 6]
    assert stopped[0] == answers[0][: answers[0].index(stop) + 1]


def test_batched_samples_and_choices_are_torchs(tmp_path):
    folder = tiny_model(tmp_path, "mistral", sliding_window=20, initializer_range=0.3)
    backend, asked = load(folder, job={"stop_token_ids": list(range(2, 60))}), prompts()
    sampled = completions(backend, asked, 70, range(8), temperature=0.9, at_once=3)
    assert_plain(asked, sampled, backend.logits, temperature=0.9)
    on_torch = loaded.load(folder, {"name": "full"}, stops=range(2, 60))
    assert [each.tokens for each in sampled] == greedy(on_torch, asked, 70, seeds=range(8), temperature=0.9)
    assert_likeliest(asked[:4], completions(backend, asked[:4], 1, choices=CHOICES, at_once=3), on_torch.logits)
