"""The merge, tensor by tensor, against what the run measured and what peft merges."""

import ctypes
import sys

import psutil
import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from ftpipe import FtpipeError
from ftpipe.exporters.merged import write_merged
from ftpipe.exporters.merged_tensors import MergedTensors, write_shards
from tests.exporters.measuring import BOTH, as_trained, loaded, loss_of
from tests.exporters.test_exports import base_model_without_chat_tokens
from tests.families import family_model
from tests.support import tiny_model

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def assert_merged_measures_the_reported_loss(run, rel=1e-5, **options):
    before, after = run.record["eval_loss"].values()
    model = loaded(AutoModelForCausalLM, run.path / "merged", **options)
    assert after < before - 0.05
    assert loss_of(model, run.path / "merged") == pytest.approx(after, rel=rel)
    return model


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "changed", {"format": "pt"})
    return (folder / "changed").replace(folder / "model.safetensors").parent


@pytest.mark.parametrize(
    ("tied", "settings"),
    [
        (False, ["method=dora", "method.rslora=true", "method.modules_to_save=[lm_head,norm]"]),
        (True, ["method.rslora=true", "method.modules_to_save=[embed_tokens]"]),
    ],
)
def test_every_kind_of_adapter_weight_reaches_both_exports(trained, tmp_path, tied, settings):
    base = base_model_without_chat_tokens(tmp_path / "base", tied)
    run = trained(f"model.name={base}", "model.chat_template=chatml", BOTH, *settings)
    model = assert_merged_measures_the_reported_loss(run)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == model.config.tie_word_embeddings == tied
    in_peft = AutoPeftModelForCausalLM.from_pretrained(run.path / "adapter").merge_and_unload()
    torch.testing.assert_close(model.state_dict(), in_peft.state_dict())


@pytest.mark.parametrize("settings", [["method=dora", "method.modules_to_save=[wte]"], ["method=full"]])
def test_gpt2_as_published_has_no_prefix_and_stores_its_masks(trained, tmp_path, settings):
    def as_published(tensors):
        mask = {"h.0.attn.bias": torch.ones(1, 1, 8, 8).tril()}
        return mask | {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}

    base = rewrite(tiny_model(tmp_path / "base", "gpt2"), as_published)
    run = trained(f"model.name={base}", "export.formats=[merged]", *settings)
    assert_merged_measures_the_reported_loss(run)
    assert load_file(run.path / "merged/model.safetensors").keys() == load_file(base / "model.safetensors").keys()


def test_experts_that_train_as_one_tensor_are_stored_apart_again(trained, tmp_path):
    base = tiny_model(tmp_path / "base", "mixtral", **EXPERTS)
    run = trained(f"model.name={base}", "method=full")
    assert_merged_measures_the_reported_loss(run)
    names = load_file(run.path / "merged/model.safetensors").keys()
    assert names == load_file(base / "model.safetensors").keys()
    assert "model.layers.0.block_sparse_moe.experts.3.w1.weight" in names


@pytest.mark.parametrize("differs", [False, True])
def test_a_tied_head_that_is_stored_too(trained, tmp_path, differs):
    def with_head(tensors):
        return {**tensors, "lm_head.weight": tensors["model.embed_tokens.weight"] * (1 + differs)}

    base = rewrite(tiny_model(tmp_path / "base", tie_word_embeddings=True), with_head)
    model = assert_merged_measures_the_reported_loss(trained(f"model.name={base}", "method=full"))
    assert model.config.tie_word_embeddings != differs


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_a_16_bit_run_is_merged_in_its_precision(trained, pipeline, precision, dtype):
    run = trained(f"device.precision={precision}", BOTH)
    assert loaded(AutoModelForCausalLM, run.path / "merged").dtype == dtype
    exact = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(pipeline.model), run.path / "adapter")
    rounded = {name: each.to(dtype) for name, each in exact.merge_and_unload().state_dict().items()}
    torch.testing.assert_close(load_file(run.path / "merged/model.safetensors"), rounded)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_qlora_is_merged_into_the_weights_that_it_trained_on(trained, tmp_path, architecture):
    base = tiny_model(tmp_path / "base", architecture)
    targets = f"method.targets=[{'c_fc' if 'gpt' in architecture else 'v_proj'}]"
    run = trained(f"model.name={base}", "method=qlora", targets, BOTH)
    assert_merged_measures_the_reported_loss(run)


@pytest.mark.parametrize("frozen", [0, 20])
def test_osft_factors_are_multiplied_out_into_shards(model_folder, tmp_path, recorder, frozen):
    layer, weight = "model.layers.1.mlp.up_proj", torch.randn(64, 32)
    u, s, v = torch.linalg.svd(weight, full_matrices=False)
    saved = {"model.norm.weight": torch.randn(32)}
    for part, ranks in (("high", slice(frozen)), ("low", slice(frozen, None))):
        saved |= {f"{layer}.u_{part}": u[:, ranks], f"{layer}.s_{part}": s[ranks], f"{layer}.v_{part}": v[ranks]}
    save_file({name: each.contiguous() for name, each in saved.items()}, tmp_path / "weights")
    tensors = MergedTensors(as_trained(model_folder, tmp_path / "weights"), recorder)
    write_shards(tensors, tmp_path / "merged", shard_bytes=40_000)
    assert len(list((tmp_path / "merged").glob("model-*.safetensors"))) > 3
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    expected = {**base.state_dict(), f"{layer}.weight": weight, "model.norm.weight": saved["model.norm.weight"]}
    base.config.save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(loaded(AutoModelForCausalLM, tmp_path / "merged").state_dict(), expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.layers.7.input_layernorm.weight", "changes model.layers.7.input_layernorm.weight, which"),
        ("model.layers.0.mlp.up_proj.lora_A.weight", "is incomplete"),
        ("model.norm.weight", "has the shape"),
    ],
)
def test_a_trained_tensor_is_never_dropped(model_folder, tmp_path, recorder, name, message):
    save_file({name: torch.ones(3)}, tmp_path / "weights")
    with pytest.raises(FtpipeError, match=message):
        write_merged(as_trained(model_folder, tmp_path / "weights"), tmp_path / "merged", recorder)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs glibc's malloc_trim")
def test_memory_does_not_grow_with_the_model(tmp_path, recorder):
    def resident():
        """With the pages of mapped files. Free heap is handed back first, since it would hide what is allocated."""
        ctypes.CDLL(None).malloc_trim(0)
        return psutil.Process().memory_info().rss

    class Watched(MergedTensors):
        def __getitem__(self, name):
            sizes.append(resident())
            return super().__getitem__(name)

    base = tiny_model(tmp_path / "base", num_hidden_layers=8, hidden_size=256, intermediate_size=2048)
    save_file({"model.norm.weight": torch.ones(256)}, tmp_path / "weights")
    learned = as_trained(base, tmp_path / "weights")
    sizes = [resident()]
    tensors = Watched(learned, recorder)
    write_shards(tensors, tmp_path / "merged")
    assert max(sizes) - sizes[0] < (tmp_path / "merged/model.safetensors").stat().st_size / 4


def test_embeddings_for_each_block_grow_with_the_vocabulary(pipeline, tmp_path):
    base = family_model(tmp_path / "base", "gemma4_text")
    run = pipeline.run(f"model.name={base}", "model.special_tokens=['<new>']", "export.formats=[merged]")
    table = loaded(AutoModelForCausalLM, run.path / "merged").model.embed_tokens_per_layer.weight
    assert len(table) == 385 and torch.allclose(table[-1], table[:-1].mean(0), atol=1e-6)
    assert run.record["exports"]["merged"]["check"]["kl"] < 1e-8
