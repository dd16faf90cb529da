"""Orthogonal subspace fine-tuning (OSFT), which keeps updates orthogonal to each weight's top singular vectors."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from ftpipe.backends.model_job import Job
from ftpipe.backends.torch.methods.base import TorchMethod
from ftpipe.backends.torch.process_group import ProcessGroup
from ftpipe.backends.torch.tensor_ops import all_close, assign, full_tensor
from ftpipe.methods.osft import Osft, frozen_rank
from ftpipe.models.experts import Experts
from ftpipe.models.layers import adaptable_layers
from ftpipe.pipeline.atomic_files import replacing
from ftpipe.pipeline.errors import InputError

# U, S and V, where the weight is U·diag(S)·V.
Factors = tuple[Tensor, ...]


def decompose(weight: Tensor) -> Factors:
    """Return a weight's thin SVD, largest singular values first. Signs are arbitrary, so ranks must share a result."""
    u, s, v = torch.linalg.svd(weight.detach().to("cpu", torch.float32), full_matrices=False)
    return u, s, v


def clear_of_columns(matrix: Tensor, basis: Tensor) -> Tensor:
    """Project a matrix's columns onto the orthogonal complement of the orthonormal columns of `basis`, in fp32."""
    with torch.autocast(matrix.device.type, enabled=False):
        matrix, basis = matrix.float(), basis.float()
        return torch.addmm(matrix, basis, basis.T @ matrix, alpha=-1)


def clear_of_rows(matrix: Tensor, basis: Tensor) -> Tensor:
    return clear_of_columns(matrix.T, basis.T).T


class SplitLinear(nn.Module):
    """A linear layer stored as SVD factors: frozen ones for the top singular values, trainable ones for the rest."""

    def __init__(self, layer: nn.Linear | Conv1D, factors: Factors, rank: int) -> None:
        super().__init__()

        def parameter(values: Tensor, trains: bool) -> nn.Parameter:
            return nn.Parameter(values.to(layer.weight, copy=True, memory_format=torch.contiguous_format), trains)

        u, s, v = factors
        self.u_high, self.s_high, self.v_high = (parameter(each, False) for each in (u[:, :rank], s[:rank], v[:rank]))
        self.u_low, self.s_low, self.v_low = (parameter(each, True) for each in (u[:, rank:], s[rank:], v[rank:]))
        self.bias = layer.bias
        self.frozen_rank = rank
        # Conv1D stores its weight as (inputs, outputs).
        self._is_transposed = isinstance(layer, Conv1D)

    @property
    def weight(self) -> Tensor:
        """Rebuild the dense weight, for models such as Mamba that read it instead of calling the layer."""
        return (self.u_high * self.s_high) @ self.v_high + (self.u_low * self.s_low) @ self.v_low

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self._through(inputs, self.u_low, self.s_low, self.v_low, self.bias)
        if self.frozen_rank:
            outputs = outputs + self._through(inputs, self.u_high, self.s_high, self.v_high, None)
        return outputs

    def _through(self, inputs: Tensor, u: Tensor, s: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        down, up = (u.T, v.T) if self._is_transposed else (v, u)
        narrow = functional.linear(inputs, down)
        # Under autocast, fp32 values would widen the activations that are kept for the backward.
        return functional.linear(narrow * s.to(narrow.dtype), up, bias)


class TorchOsft(TorchMethod):
    """Replaces the target layers with `SplitLinear`, and keeps their updates orthogonal to the frozen factors."""

    def __init__(self, model: Any, job: Job, added_tokens: list[int]) -> None:
        super().__init__(model, job, added_tokens)
        self._model, self._ratio = model, job.method.unfreeze_rank_ratio
        self._waiting = cast(Osft, job.method.build()).split(adaptable_layers(model), Experts.of(model))
        _check_splittable(model, self._waiting)
        self._layers: dict[str, SplitLinear] = {}
        self._cache = job.method_cache

    def fill_cache(self, ranks: ProcessGroup) -> None:
        """Compute and store the SVD of each target layer that is not yet cached, dividing the layers among ranks."""
        if self._cache is None:
            return
        missing = [name for name in self._waiting if not self._file(name).exists()]
        # Layers of one size take equally long.
        missing.sort(key=lambda name: self._model.get_submodule(name).weight.numel())
        missing = ranks.broadcast(missing)
        for first in range(0, len(missing), ranks.size):
            names = missing[first : first + ranks.size]
            own = decompose(self._model.get_submodule(names[ranks.rank]).weight) if ranks.rank < len(names) else ()
            if ranks.rank and own:
                ranks.send_to_first(own)
            for source, name in enumerate(() if ranks.rank else names):
                factors = ranks.receive(source) if source else own
                with replacing(self._file(name)) as scratch:
                    save_file({key: each.contiguous() for key, each in zip("usv", factors, strict=True)}, scratch)

    def prepare(self, part: nn.Module, ranks: ProcessGroup) -> None:
        """Replace the target layers in `part` with `SplitLinear`, one at a time so that each dense weight is freed."""
        inside = {id(module) for module in part.modules()}
        for name in [name for name in self._waiting if id(self._model.get_submodule(name)) in inside]:
            dense = self._model.get_submodule(name)
            rank = frozen_rank(min(dense.weight.shape), self._ratio)
            factors = (None, None, None) if ranks.rank else self._factors(name)
            self._layers[name] = SplitLinear(dense, tuple(map(ranks.broadcast_tensor, factors)), rank)
            self._model.set_submodule(name, self._layers[name])
            self._waiting.remove(name)

    def frozen_state(self) -> dict[str, nn.Parameter]:
        return {
            f"{name}.{factor}": layer.get_parameter(factor)
            for name, layer in self._layers.items()
            for factor in ("u_high", "s_high", "v_high")
        }

    def before_step(self) -> None:
        self._project(lambda parameter: parameter.grad)

    def after_step(self) -> None:
        # AdamW scales each element on its own, so even a projected gradient gives a step that leaks.
        self._project(lambda parameter: parameter)

    def _factors(self, name: str) -> Factors:
        if self._cache is None:
            return decompose(self._model.get_submodule(name).weight)
        stored = load_file(self._file(name))
        return tuple(stored[key] for key in "usv")

    def _file(self, name: str) -> Path:
        assert self._cache
        return self._cache / f"{name}.safetensors"

    @torch.no_grad()
    def _project(self, pick: Callable[[nn.Parameter], Any]) -> None:
        for layer in self._layers.values():
            if layer.frozen_rank:
                u, v = pick(layer.u_low), pick(layer.v_low)
                assign(u, clear_of_columns(full_tensor(u), full_tensor(layer.u_high)))
                assign(v, clear_of_rows(full_tensor(v), full_tensor(layer.v_high)))


def _check_splittable(model: Any, names: list[str]) -> None:
    owners = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    for name in names:
        layer = model.get_submodule(name)
        if owners[id(layer.weight)] > 1:
            obstacle = "shares its weight with another layer"
        elif not torch.isfinite(layer.weight).all():
            obstacle = "has weights that are not finite"
        elif type(layer) not in (nn.Linear, Conv1D) and not _is_plain_product(layer):
            obstacle = "does more than multiply by its weight"
        else:
            continue
        raise InputError(
            f"method=osft cannot split {name}, which {obstacle}. "
            f"Leave it out with 'method.targets=[-{name.rpartition('.')[2]}]', or use another method."
        )


@torch.no_grad()
def _is_plain_product(layer: Any) -> bool:
    """Test whether a subclass of nn.Linear computes a plain linear map. Some route tokens to experts instead."""
    sample = layer.weight[:2]
    try:
        outputs, plain = layer(sample), functional.linear(sample, layer.weight, layer.bias)
    except RuntimeError:
        return False
    return isinstance(outputs, Tensor) and all_close([outputs], [plain], 0.01)
