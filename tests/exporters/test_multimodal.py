import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from ftpipe.training.step_plan import FAST_PATHS
from tests.backends.loaded import load
from tests.exporters.measuring import BOTH, loaded, loss_of
from tests.tiny_multimodal import tiny_multimodal


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    ("family", "method"),
    [("gemma3", "lora"), ("gemma3", "qlora"), ("gemma3", "full"), ("mistral3", "lora"), ("qwen2_vl", "dora")],
)
def test_a_multimodal_model_trains_on_text_and_keeps_its_tower(trained, tmp_path, family, method):
    base = tiny_multimodal(tmp_path / "base", family)
    # Weight decay would shrink a tower that is not frozen, though it gets no gradient.
    settings = ["train.weight_decay=0.1", f"train.show_answers={int(method == 'lora')}", "model.chat_template=chatml"]
    run = trained(f"model.name={base}", f"method={method}", *settings, *[BOTH] * (method != "full"))
    before, after = run.record["eval_loss"].values()
    assert after < before - 0.05 and tuple(run.record["training"]["fast_paths"]) == FAST_PATHS
    learned = load_file(run.path / "checkpoint/weights.safetensors")
    assert all(name.startswith(("model.language_model.", "lm_head.")) for name in learned)

    merged = run.path / "merged"
    loss = loss_of(loaded(AutoModelForImageTextToText, merged), merged)
    assert loss == pytest.approx(after, rel=1e-5)
    if method != "full":
        in_peft = AutoPeftModelForCausalLM.from_pretrained(run.path / "adapter")
        # peft loads the original weights, and QLoRA is merged into the dequantized ones.
        assert loss_of(in_peft, base) == pytest.approx(loss, rel=0.03 if method == "qlora" else 1e-5)
    old, new = load_file(base / "model.safetensors"), load_file(merged / "model.safetensors")
    tower = [name for name in old if "vis" in name or "projector" in name]
    assert old.keys() == new.keys() and tower and all(torch.equal(old[name], new[name]) for name in tower)
    assert (merged / "preprocessor_config.json").read_text() == (base / "preprocessor_config.json").read_text()


def test_qlora_quantizes_only_the_language_models_blocks(tmp_path):
    model = load(tiny_multimodal(tmp_path / "base", "mistral3"), {"name": "qlora"}).model
    quantized = [name for name, each in model.named_parameters() if hasattr(each, "quant_state")]
    assert len(quantized) == 14 and all(name.startswith("model.language_model.layers.") for name in quantized)
