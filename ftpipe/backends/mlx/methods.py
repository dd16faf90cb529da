"""Full fine-tuning, LoRA, QLoRA and DoRA on MLX. Adapters are built as peft builds them, and saved in its format."""

import math
from pathlib import Path
from typing import Any

import mlx.core as mx

from ftpipe.backends.mlx.device import save_arrays, to_host
from ftpipe.backends.mlx.layers import Linear, Lora, TokenTable, trainable_dtype
from ftpipe.backends.mlx.loading import HEAD, Model
from ftpipe.backends.model_job import Job
from ftpipe.methods.lora import ReadRows, down_matrix, shortest_names, token_rows
from ftpipe.methods.targets import refuse_quantized, saved_modules
from ftpipe.models.experts import Experts
from ftpipe.pipeline.atomic_files import write_json
from ftpipe.pipeline.errors import InputError

_SAVED, _MAGNITUDE, _ROWS = "modules_to_save", "lora_magnitude_vector", "token_adapter.trainable_tokens_delta"
_BITS, _GROUP_SIZES = 4, (64, 32)


class MlxFrozen:
    """Freezes an MLX model for inference."""

    def __init__(self, model: Model, job: Job) -> None:
        self.token_rows: list[int] = []
        # The fast-path self-check needs a gradient to compare, so this one weight gets one.
        model.parameters.add(f"{model.architecture.trunk_name}.norm.weight", model.trunk.norm, "weight")


class MlxFull:
    def __init__(self, model: Model, job: Job) -> None:
        if described_quantization(model):
            raise InputError(
                f"model.name={job.model_name} is quantized, so method={job.method.name} cannot train its weights. "
                "Use method=lora, or name the unquantized model."
            )
        self.token_rows: list[int] = []
        for name, module, key in model.weights():
            model.parameters.add(f"{name}.{key}", module, key)


class MlxLora:
    def __init__(self, model: Model, job: Job) -> None:
        self._model, self._job = model, job
        method = job.method
        linear = model.linear_layers()
        if method.build().quantizes_base:
            quantize(model)
        self._saved = _saved_modules(model, method.modules_to_save)
        self._ties_saved_tables = model.is_tied and model.embedding_name in self._saved
        self._targets = method.build_adapter().adapted(list(linear), Experts(), self._saved).layers
        for name, module, key in model.weights():
            if name in self._saved:
                model.parameters.add(f"{name}.{_SAVED}.{key}", module, key)
        self._row_owners = [name for name in model.tables() if name not in self._saved]
        self.token_rows = self._train_token_rows()
        for name in self._targets:
            self._adapt(name, linear[name])
        dtype = trainable_dtype(job)
        model.parameters.write({name: each.astype(dtype) for name, each in model.parameters.read().items()})

    def save(self, folder: Path) -> None:
        tensors = {
            name.replace(f".{_SAVED}.", ".").replace(f"{_MAGNITUDE}.weight", _MAGNITUDE): each
            for name, each in self._model.parameters.read().items()
        }
        if self._ties_saved_tables:
            tensors[f"{HEAD}.weight"] = self._model.vocabulary.head.weight
        folder.mkdir(parents=True, exist_ok=True)
        save_arrays(folder / "adapter_model.safetensors", {f"base_model.model.{n}": t for n, t in tensors.items()})
        write_json(folder / "adapter_config.json", self._config())

    def _config(self) -> dict[str, Any]:
        method = self._job.method
        rows = dict.fromkeys(self._row_owners, self.token_rows) if self.token_rows else {}
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": str(self._job.model_folder),
            "inference_mode": True,
            "r": method.rank,
            "lora_alpha": int(method.alpha) if method.alpha.is_integer() else method.alpha,
            "lora_dropout": method.dropout,
            "use_rslora": method.rslora,
            "use_dora": method.build().has_magnitudes,
            "bias": "none",
            "target_modules": self._config_names(self._targets),
            "modules_to_save": self._config_names(self._saved) or None,
            "ensure_weight_tying": self._ties_saved_tables,
            "trainable_token_indices": rows or None,
        }

    def _config_names(self, names: list[str]) -> list[str]:
        model = self._model
        # A vision tower has layers of the same short names.
        if model.architecture.is_multimodal:
            return names
        return shortest_names(names, [model.embedding_name, *model.modules, HEAD])

    def _train_token_rows(self) -> list[int]:
        def reader(table: TokenTable) -> ReadRows:
            return lambda start, stop: to_host(table.weight[start:stop])

        model, tables = self._model, self._model.tables()
        chat_tokens = self._job.chat_token_ids if self._job.method.token_rows == "auto" else []
        tokens = token_rows(
            map(reader, tables.values()), chat_tokens, model.added_tokens, self._job.template_is_foreign
        )
        for name in self._row_owners if tokens else ():
            tables[name].set_rows_apart(tokens)
            model.parameters.add(f"{name}.{_ROWS}", tables[name], "rows")
        return tokens

    def _adapt(self, name: str, base: Linear) -> None:
        model, method = self._model, self._job.method
        down = down_matrix(self._job.seed, f"{name}.lora_A.weight", (method.rank, base.inputs))
        scale = method.alpha / (math.sqrt(method.rank) if method.rslora else method.rank)
        layer = Lora(name, base, mx.array(down), scale, method.dropout, model.mode)
        model.replace(name, layer)
        model.parameters.add(f"{name}.lora_A.weight", layer, "down")
        model.parameters.add(f"{name}.lora_B.weight", layer, "up")
        if method.build().has_magnitudes:
            layer.magnitude = layer.row_norms()
            mx.eval(layer.magnitude)
            model.parameters.add(f"{name}.{_MAGNITUDE}.weight", layer, "magnitude")


def _saved_modules(model: Model, wanted: list[str] | None) -> list[str]:
    if not wanted:
        return []
    known = [model.embedding_name, *model.modules, HEAD]
    names = saved_modules(known, wanted)
    refuse_quantized([name for name, each in model.linear_layers().items() if each.bits and name in names])
    tied = [model.embedding_name, HEAD] if model.is_tied else []
    # Tied tables train as one, whichever is named.
    return list(dict.fromkeys([*names, *tied])) if {*names} & {*tied} else names


def quantize(model: Model) -> None:
    """Quantize the linear layers to 4 bits, skipping any whose input width no MLX group size divides."""
    if described_quantization(model):
        return
    for layer in model.linear_layers().values():
        if size := next((size for size in _GROUP_SIZES if layer.inputs % size == 0), None):
            layer.hold_quantized(*mx.quantize(layer.weight, group_size=size, bits=_BITS))
    if not described_quantization(model):
        raise InputError(
            f"method=qlora cannot quantize model.name={model.architecture.model_name} on MLX: the width of none of its "
            f"layers is a multiple of {min(_GROUP_SIZES)}. Use method=lora."
        )


def described_quantization(model: Model) -> str | None:
    bits = [layer.bits for layer in model.linear_layers().values()]
    quantized = [each for each in bits if each]
    if not quantized:
        return None
    share = f" ({len(quantized)} of {len(bits)} layers)" if len(quantized) < len(bits) else ""
    return f"{'/'.join(map(str, sorted({*quantized})))}-bit affine{share}"
