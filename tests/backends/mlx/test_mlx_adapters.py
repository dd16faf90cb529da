import pytest
import torch
from safetensors.torch import load_file

from ftpipe import InputError
from ftpipe.models.loading import grow_embeddings
from tests.backends.loaded import assert_same, check
from tests.backends.mlx.opened import (
    answer,
    as_torch,
    disturb,
    edit_config,
    load,
    logits,
    plain_answer,
    plain_model,
    rows,
    step,
    with_adapter,
)
from tests.planning import sft_plan
from tests.support import tiny_model

ADDED = {"chat_token_ids": [0, 2, 384, 386], "template_is_foreign": True}
TIED = {"tie_word_embeddings": True}


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    ("kind", "config", "method", "job"),
    [
        ("llama", {}, {"rslora": True, "rank": 4, "targets": ["q_proj", "1.mlp.up_proj"]}, {}),
        ("llama", TIED, {}, ADDED),
        ("phi", {}, {"name": "dora"}, ADDED),
        ("llama", {}, {"modules_to_save": ["lm_head", "norm", "0.mlp.up_proj"]}, ADDED),
        ("llama", TIED, {"modules_to_save": ["lm_head", "input_layernorm"]}, ADDED),
    ],
    ids=["rslora", "tied rows", "dora with untied rows", "saved modules", "saved tied embeddings"],
)
def test_the_adapter_gives_the_same_logits_and_gradients_in_peft(tmp_path, kind, config, method, job):
    folder = tiny_model(tmp_path / "model", kind, **config)
    backend, base = load(folder, method, job=job, gradient_checkpointing=True), plain_model(folder)
    sequences = rows(*grow_embeddings(base, job.get("chat_token_ids", [])))
    ids = sequences[0][0]
    untrained = base(torch.tensor(ids)[None]).logits
    torch.testing.assert_close(logits(backend, ids), untrained, atol=1e-5, rtol=0)
    disturb(backend, tmp_path / "checkpoint")
    plain = with_adapter(base, backend, tmp_path / "ours")
    assert (logits(backend, ids) - untrained).abs().max() > 0.1
    torch.testing.assert_close(logits(backend, ids), plain(torch.tensor(ids)[None]).logits, atol=1e-4, rtol=0)
    assert check(backend) == {}
    assert_same(answer(backend, sequences), plain_answer(plain, sequences))
    plain.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    ours, theirs = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "theirs"))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"targets": ["q_prog"]}, "targets names q_prog.*Did you mean q_proj"),
        ({"modules_to_save": ["mlp"]}, "modules_to_save names mlp, which is no layer"),
        ({"modules_to_save": ["q_proj"], "targets": ["q_proj", "v_proj"]}, "is in both"),
        ({"modules_to_save": ["q_proj"], "name": "qlora"}, "4-bit weights cannot be trained"),
    ],
)
def test_layers_that_cannot_be_trained_as_asked_are_refused(model_folder, method, message):
    with pytest.raises(InputError, match=message):
        load(model_folder, method)


@pytest.mark.parametrize("name", ["lora", "dora"])
def test_dropout_follows_the_seed_survives_checkpointing_and_is_off_in_evaluation(model_folder, tmp_path, name):
    dropping, again, without = (
        load(model_folder, {"name": name, "dropout": rate}, gradient_checkpointing=checkpointing)
        for rate, checkpointing in ((0.5, False), (0.5, True), (0.0, False))
    )
    for backend in (dropping, again, without):
        disturb(backend, tmp_path)
    first = answer(dropping, rows(), seed=1)
    assert_same(answer(again, rows(), seed=1), first, 1e-5)
    plain_loss = answer(without, rows())[0]
    assert len({round(loss, 4) for loss in (first[0], answer(dropping, rows(), seed=2)[0], plain_loss)}) == 3
    plan = sft_plan(rows(), dropping.execution)
    assert dropping.evaluate(plan, lambda tokens: None).loss_sum / plan.labelled_tokens == pytest.approx(
        plain_loss, 1e-6
    )


def round_through_4_bits(model, group_sizes):
    """Returns the weights in MLX's format, and leaves the model with what they stand for."""
    import mlx.core as mx

    stored = {name: mx.array(each.numpy()) for name, each in model.state_dict().items()}
    for name, module in model.named_modules():
        if size := group_sizes(name, module):
            parts = mx.quantize(stored[f"{name}.weight"], group_size=size, bits=4)
            stored |= {f"{name}.{key}": part for key, part in zip(("weight", "scales", "biases"), parts, strict=True)}
            module.weight.data.copy_(as_torch(mx.dequantize(*parts, group_size=size, bits=4)))
    return stored


@pytest.mark.parametrize(("inner", "described"), [(64, "4-bit affine"), (48, "4-bit affine (12 of 14 layers)")])
def test_qlora_equals_peft_on_the_dequantized_weights(tmp_path, inner, described):
    folder = tiny_model(tmp_path / "model", intermediate_size=inner)
    backend, base = load(folder, {"name": "qlora"}), plain_model(folder)
    size = base.num_parameters()
    round_through_4_bits(base, lambda name, each: name.endswith("proj") and {32: 32, 64: 64}.get(each.in_features))
    disturb(backend, tmp_path / "checkpoint")
    assert_same(answer(backend, rows()), plain_answer(with_adapter(base, backend, tmp_path / "adapter"), rows()))
    facts = backend.info()
    assert facts["quantization"] == described
    assert facts["parameters"] - facts["trainable_parameters"] == size


def test_qlora_refuses_a_model_that_it_cannot_quantize(tmp_path):
    with pytest.raises(InputError, match="multiple of 32"):
        load(tiny_model(tmp_path, hidden_size=24, intermediate_size=48), {"name": "qlora"})


@pytest.mark.parametrize("name", ["lora", "qlora", "dora"])
def test_a_base_that_is_already_4_bit_trains_with_an_adapter(tmp_path, name):
    import mlx.core as mx

    folder = tiny_model(tmp_path / "model")
    base = plain_model(folder)
    stored = round_through_4_bits(base, lambda _, each: isinstance(each, torch.nn.Linear | torch.nn.Embedding) and 32)
    (folder / "model.safetensors").unlink()
    mx.save_safetensors(str(folder / "model.safetensors"), stored, {"format": "mlx"})
    edit_config(folder, quantization={"group_size": 32, "bits": 4})
    backend = load(folder, {"name": name}, job=ADDED)
    sequences = rows(*grow_embeddings(base, ADDED["chat_token_ids"]))
    disturb(backend, tmp_path / "checkpoint")
    expected = plain_answer(with_adapter(base, backend, tmp_path / "adapter"), sequences)
    assert_same(answer(backend, sequences), expected)
    assert [step(backend, sequences, 1e-2)[0] for _ in range(3)][-1] < expected[0] - 0.2
    assert backend.info()["quantization"] == "4-bit affine"
    with pytest.raises(InputError, match="is quantized, so method=full"):
        load(folder, {"name": "full"})
