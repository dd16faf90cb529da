"""The token budget against MLX's own count of its memory. Like Metal, its CPU build keeps attention scores."""

import json
from dataclasses import replace

import numpy as np
import pytest

from ftpipe.backends.token_budget import ModelShape
from ftpipe.cli.main import main
from ftpipe.hardware.devices import Mlx
from tests.backends.mlx.opened import load, step
from tests.support import tiny_model, write_rows

LENGTH = 384


@pytest.mark.parametrize(("architecture", "precision"), [("llama", "bf16"), ("gemma2", "fp32")])
def test_the_estimate_follows_the_peak_of_a_long_row(tmp_path, architecture, precision):
    import mlx.core as mx

    folder = tiny_model(tmp_path, architecture, num_hidden_layers=4, num_attention_heads=8, head_dim=4)
    backend = load(folder, precision=precision, job={"longest": LENGTH})
    shape, row = ModelShape.of(backend.model.architecture.config), np.random.default_rng(0).integers(3, 300, LENGTH)
    for share in (0, 0.5, 1):
        execution = backend.execution = replace(backend.execution.recomputing(share, False), max_tokens=LENGTH)
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        step(backend, [(row, np.ones(LENGTH, bool))])
        estimate = shape.activation_bytes(LENGTH, precision, execution)
        estimate += shape.score_bytes(LENGTH, backend._job, execution)
        assert 0.95 < estimate / (mx.get_peak_memory() - before) < 1.35, share


def test_plan_counts_the_scores(pipeline, capsys):
    write_rows(pipeline.data, [{"text": "The river runs past the old stone bridge. " * 400}])
    settings = "device=mlx", "data.max_length=2048", "data.eval_rows=0", "train.batch_size=1"
    assert main(["plan", *pipeline.overrides(*settings), "--json"]) == 0
    activations = json.loads(capsys.readouterr().out)["memory"]["parts"]["activations"] - Mlx.logits_bytes
    # Two blocks keep a matrix each, for four heads in fp32, and the backward works with two or three more.
    # All the other activations together are less than one.
    assert 4 < activations / (4 * 2048 * 2048 * 4) < 6


def test_on_metal_the_recommended_memory_is_wired(model_folder, monkeypatch):
    import mlx.core as mx

    limits = []
    monkeypatch.setattr(mx, "set_wired_limit", limits.append)
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 12 << 30})
    for is_metal in (False, True):
        monkeypatch.setattr("ftpipe.backends.mlx.device._is_metal", lambda is_metal=is_metal: is_metal)
        load(model_folder)
    assert limits == [12 << 30]
