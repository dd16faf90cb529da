"""LoRA, QLoRA and DoRA through peft, with fully trained modules and trainable embedding rows for chat tokens."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.pytorch_utils import Conv1D

from ftpipe.backends.model_job import Job
from ftpipe.backends.torch.loading import is_quantized, trainable_dtype
from ftpipe.backends.torch.methods.base import TorchMethod
from ftpipe.backends.torch.nf4_quantization import unpacked_shapes
from ftpipe.backends.torch.tensor_ops import DTYPES
from ftpipe.methods.lora import Lora, ReadRows, down_matrix, shortest_names, token_rows
from ftpipe.methods.targets import Targets, refuse_quantized, saved_modules
from ftpipe.models.experts import Experts
from ftpipe.models.layers import adaptable_layers, is_multimodal, loadable_names, text_modules
from ftpipe.models.vision_tower import lora_modules
from ftpipe.pipeline.atomic_files import write_text
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.package_versions import version_of

# In a model with stacked experts, peft reads these as the names that the experts had in transformers 4.
_TAKEN_FOR_EXPERTS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3", "gate")


class TorchLora(TorchMethod):
    def __init__(self, model: Any, job: Job, added_tokens: list[int]) -> None:
        self.token_rows = _rows_to_train(model, job, added_tokens)
        self._wrapper = _add_adapter(model, job, self.token_rows)
        self._is_sharded = job.engine.shards_weights

    def save_adapter(self, folder: Path | None, gather: Callable[[nn.Parameter], Tensor]) -> None:
        # Tied modules share a parameter, which peft stores under each name.
        named = self._wrapper.named_parameters(remove_duplicate=False)
        weights = {name: gather(each).cpu().clone() for name, each in named if each.requires_grad}
        if folder:
            state = weights if self._is_sharded else None
            # Where it finds no model card, peft compiles the Hub's template for one, which takes longer than the rest.
            write_text(card := folder / "README.md", "---\nlibrary_name: peft\n---\n")
            self._wrapper.save_pretrained(folder, save_embedding_layers=False, state_dict=state)
            respell_for_peft(self._wrapper.get_base_model(), folder / "adapter_model.safetensors")
            card.unlink()


def _add_adapter(model: Any, job: Job, token_rows: Sequence[int]) -> Any:
    """Add LoRA layers to the model in place, and return the PeftModel that can save them."""
    method = job.method
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = head.weight is embedding.weight
    whole = _modules_to_save(model, method.modules_to_save, [names[embedding], names[head]] if is_tied else [])
    experts = Experts.of(model)
    targets = method.build_adapter().adapted(adaptable_layers(model), experts, whole)
    tower_layers, projectors = lora_modules(model, method.vision)
    targets = replace(targets, layers=targets.layers + tower_layers)
    owners = [names[owner] for owner in ([embedding] if is_tied else [embedding, head]) if names[owner] not in whole]
    saved = shortest_names(whole, names.values()) + projectors
    selection = peft_selection(model, method.build_adapter(), targets, experts)
    config = LoraConfig(
        task_type=_task_type(model),
        r=method.rank,
        lora_alpha=int(method.alpha) if method.alpha.is_integer() else method.alpha,
        # peft has no dropout for stacked experts, and would refuse to load an adapter that names any.
        lora_dropout=0.0 if targets.stacks else method.dropout,
        use_rslora=method.rslora,
        use_dora=method.build().has_magnitudes,
        fan_in_fan_out=any(isinstance(model.get_submodule(name), Conv1D) for name in targets.layers[:1]),
        modules_to_save=list(saved) or None,
        ensure_weight_tying=is_tied and names[head] in whole,
        trainable_token_indices={owner: list(token_rows) for owner in owners} if token_rows and owners else None,
        **selection,
    )
    with unpacked_shapes(model):
        wrapper = get_peft_model(model, config)
    if experts.stacks and not method.legacy_experts:
        refuse_skipped_layers(model, targets)
        # peft shortens a long list to endings, which it would take for the experts' too when it loads the adapter.
        wrapper.peft_config["default"].target_modules = selection["target_modules"]
    for name in targets.layers if targets.stacks and method.dropout else ():
        model.get_submodule(name).lora_dropout["default"] = nn.Dropout(method.dropout)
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
            values = down_matrix(job.seed, plain_name(name), tuple(parameter.shape))
            parameter.data.copy_(torch.from_numpy(values))
        if "lora_magnitude_vector" in name:
            parameter.data.copy_(_magnitudes(model.get_submodule(name.partition(".lora_magnitude_vector")[0])))
    return wrapper


def plain_name(parameter_name: str) -> str:
    """Return a parameter's name without peft's adapter name, ".default"."""
    return parameter_name.replace(".default", "")


def _rows_to_train(model: Any, job: Job, added: list[int]) -> list[int]:
    def reader(table: Tensor) -> ReadRows:
        return lambda start, stop: table[start:stop].detach().float().cpu().numpy()

    if job.method.token_rows == "added":
        return sorted(added)
    tables = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    return token_rows(map(reader, tables), job.chat_token_ids, added, job.template_is_foreign)


def _modules_to_save(model: Any, wanted: list[str] | None, tied: list[str]) -> list[str]:
    """Return the names of the modules to train in full. A tied embedding and output layer always train together."""
    if not wanted:
        return []
    modules = text_modules(model)
    leaves = [name for name, module in modules.items() if _has_only_own_weights(module)]
    found = saved_modules(leaves, wanted)
    refuse_quantized([name for name in found if is_quantized(modules[name])])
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


def _task_type(model: Any) -> str | None:
    """Return peft's task type: "CAUSAL_LM", or None for a multimodal model that AutoModelForCausalLM would not load."""
    kind = type(model.config)
    is_causal_lm = kind in MODEL_FOR_CAUSAL_LM_MAPPING and MODEL_FOR_CAUSAL_LM_MAPPING[kind] is type(model)
    return "CAUSAL_LM" if is_causal_lm or not is_multimodal(model.config) else None


def _magnitudes(layer: Any) -> Tensor:
    """Return DoRA's initial magnitude vector in fp32."""
    # With peft's rounded magnitudes, an untrained adapter would change the model's outputs.
    weight = dequantize_module_weight(layer.get_base_layer()).float()
    lengths: Tensor = torch.linalg.vector_norm(weight, dim=0 if layer.fan_in_fan_out else 1)
    return lengths


def peft_selection(model: Any, method: Lora, targets: Targets, experts: Experts) -> dict[str, Any]:
    """Return the LoraConfig fields that select exactly the target layers and experts, and set the experts' rank."""
    modules = shortest_names(targets.layers, (name for name, _ in model.named_modules()))
    if method.legacy_experts:
        return {"target_modules": modules}
    if experts.stacks and (unclear := {*modules} & {*_TAKEN_FOR_EXPERTS}):
        in_full = [name for name in targets.layers if name.rpartition(".")[2] in unclear]
        modules = [name for name in modules if name not in unclear] + in_full
    stacks = _short_stacks(targets.stacks, [name for name, _ in model.named_parameters()])
    apart = {*targets.layers} & {*experts.layers}
    patterns = sorted({*map(re.escape, stacks), *(re.sub(r"\d+", r"\\d+", re.escape(name)) for name in apart)})
    # The experts keep the other layers' scale, so one learning rate suits all.
    rank = method.rank_of_experts(experts)
    alpha = method.alpha * (math.sqrt(rank / method.rank) if method.rslora else rank / method.rank)
    patterns = patterns if rank != method.rank else []
    return {
        "target_modules": modules,
        "target_parameters": stacks or None,
        "rank_pattern": dict.fromkeys(patterns, rank),
        "alpha_pattern": dict.fromkeys(patterns, int(alpha) if alpha.is_integer() else alpha),
    }


def refuse_skipped_layers(model: Any, targets: Targets) -> None:
    """Refuse the run if peft skipped a target layer, as peft 0.21 does with dense MLPs in a model with experts."""
    if skipped := [name for name in targets.layers if not isinstance(model.get_submodule(name), LoraLayer)]:
        mlps = dict.fromkeys(f"-{name.split('.')[-2]}.{name.split('.')[-1]}" for name in skipped)
        raise InputError(
            f"peft {version_of('peft')} cannot adapt {skipped[0]} in a model with stacked experts. Upgrade to peft "
            f"0.22, or leave such layers out with 'method.targets=[{','.join(mlps)}]'."
        )


def _short_stacks(stacks: list[str], parameters: list[str]) -> list[str]:
    """Shorten expert parameter names to suffixes such as `experts.down_proj`, if those match the same parameters."""

    def ending(name: str) -> str:
        return ".".join(name.split(".")[-2:])

    endings = set(map(ending, stacks))
    return sorted(endings) if {name for name in parameters if ending(name) in endings} == {*stacks} else stacks


def respell_for_peft(model: Any, path: Path) -> None:
    """Rename tensors in a saved adapter file so that peft loads them instead of silently dropping them."""
    with safe_open(path, "pt") as file:
        names, metadata = loadable_names(model, file.keys()), file.metadata()
    if any(new not in (old, None) for old, new in names.items()):
        save_file({names[name] or name: each.clone() for name, each in load_file(path).items()}, path, metadata)
