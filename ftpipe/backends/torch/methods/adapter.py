"""Making a loaded model trainable: LoRA layers, whole modules, and embedding rows for chat tokens it never learned."""

from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.pytorch_utils import Conv1D

from ftpipe.backends.job import Job
from ftpipe.backends.torch.loading import is_quantized, trainable_dtype
from ftpipe.backends.torch.tensors import DTYPES
from ftpipe.methods import trainable
from ftpipe.methods.settings import MethodSettings
from ftpipe.models.layers import adaptable_layers, is_multimodal, text_modules
from ftpipe.pipeline.errors import InputError


def add_adapter(model: Any, job: Job, token_rows: Sequence[int]) -> Any:
    """Adapt the model in place, and return peft's wrapper, which can save the adapter."""
    method = job.method
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = head.weight is embedding.weight
    whole = _modules_to_save(model, method.modules_to_save, [names[embedding], names[head]] if is_tied else [])
    layers = _layers_to_adapt(model, method, whole)
    owners = [names[owner] for owner in ([embedding] if is_tied else [embedding, head]) if names[owner] not in whole]
    saved = trainable.shortest_names(whole, names.values())
    config = LoraConfig(
        task_type=_task_type(model),
        r=method.rank,
        lora_alpha=int(method.alpha) if method.alpha.is_integer() else method.alpha,
        lora_dropout=method.dropout,
        use_rslora=method.rslora,
        use_dora=method.name == "dora",
        target_modules=trainable.shortest_names(layers, names.values()),
        fan_in_fan_out=isinstance(model.get_submodule(layers[0]), Conv1D),
        modules_to_save=list(saved) or None,
        ensure_weight_tying=is_tied and names[head] in whole,
        trainable_token_indices={owner: list(token_rows) for owner in owners} if token_rows and owners else None,
    )
    wrapper = get_peft_model(model, config)
    for name in whole:
        if isinstance(model.get_submodule(name).original_module, nn.Embedding):
            # An fp32 table would widen every block's input, which a 16-bit LayerNorm refuses.
            model.get_submodule(name).register_forward_hook(lambda _, __, rows: rows.to(DTYPES[job.device.precision]))
    # peft strikes a tied head off this list, and without it would not tie an embedding such as `wte` when loading.
    wrapper.peft_config["default"].modules_to_save = saved or None
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(trainable_dtype(job))
        if "lora_A" in name:
            values = trainable.down_matrix(job.seed, plain_name(name), tuple(parameter.shape))
            parameter.data.copy_(torch.from_numpy(values))
        if "lora_magnitude_vector" in name:
            parameter.data.copy_(_magnitudes(model.get_submodule(name.partition(".lora_magnitude_vector")[0])))
    return wrapper


def plain_name(parameter_name: str) -> str:
    """Without peft's name for the adapter."""
    return parameter_name.replace(".default", "")


def rows_to_train(model: Any, job: Job, added: list[int]) -> list[int]:
    def reader(table: Tensor) -> trainable.Table:
        return lambda start, stop: table[start:stop].detach().float().cpu().numpy()

    tables = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    return trainable.token_rows(job, map(reader, tables), added)


def target_layers(model: Any, wanted: list[str] | None) -> list[str]:
    return trainable.target_layers(adaptable_layers(model), wanted)


def _modules_to_save(model: Any, wanted: list[str] | None, tied: list[str]) -> list[str]:
    """`tied` are an embedding and a head that share their weight. They train as one, or not at all."""
    if not wanted:
        return []
    modules = text_modules(model)
    leaves = [name for name, module in modules.items() if _has_only_own_weights(module)]
    found = trainable.matching(leaves, wanted, "method.modules_to_save", "layer of this model that has weights")
    if quantized := next((name for name in found if is_quantized(modules[name])), None):
        raise InputError(
            f"method.modules_to_save names {quantized}, whose 4-bit weights cannot be trained. "
            "Remove it, or use method=lora on an unquantized model."
        )
    if not {*tied} & {*found}:
        return found
    if model.get_output_embeddings().bias is not None:
        raise InputError(
            f"method.modules_to_save cannot train {' and '.join(tied)}: peft would drop the bias of this tied output "
            "layer. Remove them, or use method=full."
        )
    return list(dict.fromkeys([*found, *tied]))


def _has_only_own_weights(module: nn.Module) -> bool:
    return 0 < len(list(module.parameters(recurse=False))) == len(list(module.parameters()))


def _layers_to_adapt(model: Any, method: MethodSettings, whole: list[str]) -> list[str]:
    targets = target_layers(model, method.targets)
    layers = [name for name in targets if name not in whole]
    if not layers or (method.targets and layers != targets):
        both = next((name for name in targets if name in whole), None)
        raise InputError(
            f"{both} is in both method.targets and method.modules_to_save. A layer is either adapted or trained in "
            "full, and at least one must be adapted."
            if both
            else "This model's blocks have no linear layers to adapt. Use method=full."
        )
    return layers


def _task_type(model: Any) -> str | None:
    """Without one, peft records the model's class, which it needs where AutoModelForCausalLM would pick another."""
    kind = type(model.config)
    is_causal_lm = kind in MODEL_FOR_CAUSAL_LM_MAPPING and MODEL_FOR_CAUSAL_LM_MAPPING[kind] is type(model)
    return "CAUSAL_LM" if is_causal_lm or not is_multimodal(model.config) else None


def _magnitudes(layer: Any) -> Tensor:
    """DoRA's start. peft rounds it to the base's precision, so that the untrained adapter would change the model."""
    weight = dequantize_module_weight(layer.get_base_layer()).float()
    lengths: Tensor = torch.linalg.vector_norm(weight, dim=0 if layer.fan_in_fan_out else 1)
    return lengths
