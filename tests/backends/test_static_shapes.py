import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer
from torch.utils._python_dispatch import TorchDispatchMode

from ftpipe.backends.model_job import Setup
from ftpipe.backends.token_budget import ModelShape, fitting_execution
from ftpipe.backends.torch.devices.cpu import CpuDevice
from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.methods.settings import MethodSettings
from ftpipe.pipeline.errors import InputError
from ftpipe.training.micro_batch_planner import bucket
from ftpipe.training.schedule import Batches
from ftpipe.training.settings import TrainSettings
from ftpipe.training.step_plan import CHUNKED_LOSS, ExecutionOptions
from tests.backends.loaded import ARCHITECTURES, assert_same, check, gradients_of, load, plain_answer, sequences
from tests.planning import sft_plan
from tests.support import chat_rows, pair_rows, smollm2, tiny_model, write_rows


def rows_of(lengths):
    return [(np.arange(length + 1) % 300, np.arange(length + 1) >= (length + 1) // 2) for length in lengths]


def test_buckets_are_few_and_pad_less_than_an_eighth():
    assert len({bucket(length) for length in range(129, 4097)}) == 40
    assert all(length <= bucket(length) < length * 1.125 for length in range(1, 20_000))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(1, 600), min_size=1, max_size=40), st.integers(1, 3000))
def test_a_micro_batch_is_a_power_of_two_of_rows_within_the_budget(lengths, budget):
    passes = sft_plan(rows_of(lengths), ExecutionOptions(budget, False, (), static_shapes=True)).micro_batches
    assert sorted(row.size for each in passes for row in each.segments if row.size) == sorted(lengths)
    for each in passes:
        rows, width = len(each.segments), bucket(max(row.size for row in each.segments))
        assert rows & (rows - 1) == 0 and (rows == 1 or rows * width <= budget)
        assert sum(not row.size for row in each.segments) < rows / 2


def test_a_step_of_the_headline_recipe_is_at_most_three_micro_batches(shared_data):
    tokenizer = Tokenizer.from_file(str(smollm2() / "tokenizer.json"))
    rows = json.loads((shared_data / "alpaca_en_demo.json").read_text(encoding="utf-8"))
    # Llama's template adds about so many tokens.
    lengths = [len(tokenizer.encode(" ".join(row.values()))) + 35 for row in rows]
    # What a Gaudi 2 has left beside Llama 3.1 8B in 4 bits.
    setup = Setup(
        method=MethodSettings("qlora"),
        training=TrainSettings(),
        device=Device("hpu", "bf16"),
        settings=DeviceSettings(),
        longest=2048,
    )
    shape = ModelShape.of(
        {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
    )
    execution, random = fitting_execution(setup, shape, 85 << 30, (CHUNKED_LOSS,), True), np.random.default_rng(0)
    steps = [sft_plan(rows_of(random.choice(lengths, 16)), execution).micro_batches for _ in range(200)]
    assert max(map(len, steps)) <= 3
    shapes = [(len(each.segments), bucket(each.segments[0].size)) for step in steps for each in step]
    assert len(set(shapes)) < 64
    assert sum(rows * width for rows, width in shapes) < 1.7 * sum(each.tokens for step in steps for each in step)


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_blank_rows_change_no_loss(pipeline, objective):
    write_rows(pipeline.data, pair_rows(12) if objective == "dpo" else chat_rows(12))
    common = f"objective={objective}", "data.eval_rows=0", "train.batch_size=3", "train.lr=1e-2", "until=train"
    static, packed = (
        pipeline.run(*common, "device.static_shapes=true"),
        pipeline.run(*common, "cache=other", "output=run"),
    )
    for figure in ("loss", "grad_norm"):
        assert [each[figure] for each in static.metrics] == pytest.approx(
            [each[figure] for each in packed.metrics], 1e-4
        )


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2", "gpt2"])
def test_loss_and_gradients_match_plain_transformers(tmp_path, architecture):
    folder = tiny_model(tmp_path / "model", architecture, **ARCHITECTURES[architecture])
    backend = load(folder, static_shapes=True)
    assert check(backend) == {} and backend.execution.fast_paths == (CHUNKED_LOSS,)
    expected = plain_answer(backend, folder, sequences())
    assert_same(gradients_of(backend, sequences()), expected)
    backend.execution = replace(backend.execution, fast_paths=())
    assert_same(gradients_of(backend, sequences()), expected)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        outputs = [each for each in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(each)]
        is_masked = "scaled_dot_product" in str(operation) and (kwargs or {}).get("attn_mask") is not None
        self.seen.append((str(operation), [(each.shape, each.dtype) for each in outputs], is_masked))
        return result


@pytest.mark.parametrize("fast_paths", [True, False])
def test_no_shape_depends_on_the_rows_or_their_labels(model_folder, fast_paths):
    backend, traces = load(model_folder, static_shapes=True, fast_paths=fast_paths), []
    for lengths in ([65, 72], [70, 66]):
        plan = sft_plan(rows_of(lengths), backend.execution)
        with Operations() as operations:
            backend.compute_gradients(plan, 0, lambda tokens: None)
        traces.append(operations.seen)
    assert traces[0] == traces[1]
    names = " ".join(name for name, _, _ in traces[0])
    assert "scaled_dot_product" in names and not any(word in names for word in ("nonzero", "masked_select", "svd"))
    assert not any(is_masked for _, _, is_masked in traces[0])
    assert torch.float64 not in {dtype for _, outputs, _ in traces[0] for _, dtype in outputs}


@pytest.mark.slow
def test_a_repeated_shape_is_not_compiled_again(model_folder, monkeypatch):
    graphs = []
    monkeypatch.setattr(
        CpuDevice, "compile_backend", staticmethod(lambda graph, inputs: graphs.append(1) or graph.forward)
    )
    backend = load(model_folder, static_shapes=True, compile=True, max_tokens=60)
    # More shapes than dynamo would compile by itself.
    lengths = [33, 37, 41, 45, 49, 53]
    gradients_of(backend, rows_of(lengths))
    # The first block's input needs no gradient, so it has a graph of its own.
    assert len(graphs) == 2 * len(lengths)
    gradients_of(backend, rows_of([length + 2 for length in lengths]))
    assert len(graphs) == 2 * len(lengths)


@pytest.mark.shows("device.static_shapes")
@pytest.mark.slow
def test_compiled_static_shapes_give_the_packed_paths_losses(pipeline):
    # One length, since the real compiler takes seconds for each shape.
    write_rows(pipeline.data, [{"text": f"{row:03} " + "z" * 17} for row in range(12)])
    common = ["data.eval_rows=0", "train.batch_size=2", "train.lr=1e-2", "until=train", "device.max_tokens=32"]
    static = pipeline.run(*common, "device.static_shapes=true", "device.compile=true")
    packed = pipeline.run(*common, "cache=other", "output=other-run")
    assert static.record["training"]["fast_paths"] == ["chunked loss", "compiled blocks"]
    assert static.losses == pytest.approx(packed.losses, rel=1e-5)


class Rows(list):
    def lengths(self):
        return np.array(self)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(2, 6), st.integers(12, 60), st.integers(0, 5))
def test_length_groups_give_each_row_once_and_keep_similar_lengths_together(groups, size, seed):
    rows = Rows(np.random.default_rng(seed).permutation(size).tolist())

    def order(**amount):
        batches = Batches(rows, TrainSettings(batch_size=5, length_groups=groups, **amount), seed)
        return [rows[index] for step in range(1, batches.steps + 1) for index in batches.indices(step)]

    lengths = order(epochs=2)
    assert order(max_steps=2) == lengths[:10] and lengths[:size] != lengths[size:]
    for epoch in (lengths[:size], lengths[size:]):
        assert sorted(epoch) == list(range(size))
        members = [min(length // (size // groups), groups - 1) for length in epoch]
        assert np.count_nonzero(np.diff(members)) == groups - 1


@pytest.mark.shows("train.length_groups")
def test_length_groups_read_every_row_and_change_the_order(pipeline):
    run = pipeline.run("train.length_groups=9", "train.max_steps=9", "until=train")
    plain = pipeline.run("train.max_steps=9", "until=train")
    grouped, mixed = ([line["tokens"] for line in each.metrics] for each in (run, plain))
    assert sum(grouped) == sum(mixed) and np.std(grouped) > 1.5 * np.std(mixed)
    assert pipeline.run("train.length_groups=9", "until=train").metrics[2]["tokens"] == grouped[2]
    with pytest.raises(InputError, match="more than the 36 rows"):
        pipeline.run("train.length_groups=37")
