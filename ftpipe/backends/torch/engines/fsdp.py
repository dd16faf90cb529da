"""The FSDP2 engine: weights, gradients and optimizer state are sharded, and a block is gathered only while it runs."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard

from ftpipe.backends.torch.adamw import make_adamw
from ftpipe.backends.torch.engines.base import Engine
from ftpipe.backends.torch.engines.checkpoint_io import ParameterShard
from ftpipe.backends.torch.nf4_quantization import four_bit_state
from ftpipe.backends.torch.tensor_ops import assign, full_tensor, local_shard
from ftpipe.training.step_plan import OnProgress, StepPlan

# FSDP shards floats only. It copies fp32 bit for bit, where bf16 might lose what looks like a NaN.
_CARRIER = torch.float32
# bitsandbytes' 8-bit optimizers: the moments per scale, and the tensor size below which they stay in fp32.
_BLOCK, _SMALLEST_QUANTIZED = 256, 4096
# From torch 2.8, FSDP can average by summing and then dividing. Before, it can only be made to sum.
_AVERAGES = hasattr(FSDPModule, "set_force_sum_reduction_for_comms")
# With an older torch, generating gathers each block for each token.
_CAN_STAY_GATHERED = hasattr(FSDPModule, "set_reshard_after_forward")


class FourBitShards:
    """Lets FSDP shard 4-bit weights: their bytes are sharded as floats, and their small scales stay replicated."""

    def __init__(self, part: nn.Module) -> None:
        """Replace the module's 4-bit weights with plain fp32 views of their bytes. Call this before sharding it."""
        self._states: list[tuple[nn.Module, str, dict[str, Any]]] = []
        # The weights whose size is no multiple of four bytes. They stay unsharded.
        self.left_out: set[nn.Parameter] = set()
        for module in part.modules():
            for name, each in list(module.named_parameters(recurse=False)):
                if not four_bit_state(each) or hasattr(each, "to_local"):
                    continue
                if each.nbytes % _CARRIER.itemsize:
                    self.left_out.add(each)
                    continue
                is_stack = hasattr(each, "four_bit")
                kind, rows = ("four_bit", each.data) if is_stack else ("quant_state", each.data.view(1, -1))
                floats = rows.view(_CARRIER)
                setattr(module, name, nn.Parameter(floats if is_stack else floats.view(-1, 1), requires_grad=False))
                self._states.append((module, name, {kind: getattr(each, kind)}))

    def follow(self, part: nn.Module) -> None:
        """Make the 4-bit weights of an already sharded module keep their scales each time FSDP gathers them."""
        if self._states:
            self._attach(False)
            part.register_forward_pre_hook(partial(self._attach, True))

    def _attach(self, is_gathered: bool, *_: Any) -> None:
        for module, name, state in self._states:
            weight = getattr(module, name)
            vars(weight).update(state)
            if stack := state.get("four_bit"):
                stack.packed = weight.data.view(torch.uint8) if is_gathered else None


class ProxyOptimizer:
    """Runs a bitsandbytes optimizer, which cannot take FSDP parameters, on plain proxy tensors.

    If every rank's shard is a whole number of quantization blocks, the proxy is this rank's shard. Otherwise every rank
    updates the whole tensor. Either way the moments are quantized as in a single process, so any engine can resume from
    the checkpoint.
    """

    def __init__(self, engine: Engine) -> None:
        parameters = engine.parameters.values()
        self._is_split = {each: _splits_into_blocks(each.shape, engine.ranks.size) for each in parameters}
        self._proxies = {each: nn.Parameter(self._pick(each)(each.detach())) for each in parameters}
        self._adamw = make_adamw(self._proxies.values(), engine.job, engine.hardware)
        self.param_groups = self._adamw.param_groups
        self.state = {each: self._adamw.state[proxy] for each, proxy in self._proxies.items()}

    @torch.no_grad()
    def step(self) -> None:
        for each, proxy in self._proxies.items():
            proxy.data, proxy.grad = self._pick(each)(each.detach()), self._pick(each)(each.grad)
        self._adamw.step()
        for each, proxy in self._proxies.items():
            each.grad = proxy.grad = None
            if not self._is_split[each]:
                assign(each, proxy.data)

    def state_shard(self, parameter: nn.Parameter, kind: str, value: Tensor) -> ParameterShard:
        if not self._is_split[parameter] or kind == "step":
            return ParameterShard.of(value)
        start = ParameterShard.of(parameter).start
        if kind.startswith("absmax"):
            return ParameterShard(value, start // _BLOCK, torch.Size([-(-parameter.numel() // _BLOCK)]))
        return ParameterShard(value, start, parameter.shape)

    def _pick(self, parameter: nn.Parameter) -> Callable[..., Tensor]:
        return local_shard if self._is_split[parameter] else full_tensor


class Fsdp(Engine):
    _stays_gathered = False
    # What the weights are cast to as they are gathered, if anything.
    _gathered_dtype: torch.dtype | None = None

    def run(self, plan: StepPlan, on_progress: OnProgress | None, loss_scale: float = 1.0) -> Tensor:
        try:
            return super().run(plan, on_progress, loss_scale)
        finally:
            # Without a backward, the outer weights would stay gathered, and miss what a restore writes to the shards.
            self._sharded.reshard()

    def with_weights(self, compute: Callable[[], Tensor]) -> Tensor:
        try:
            return cast(Tensor, self.root(compute))
        finally:
            if not self._stays_gathered:
                self._sharded.reshard()

    def unscale_gradients(self, loss: Tensor, loss_scale: float) -> tuple[float, float]:
        # Each rank's loss was already divided by the whole step's tokens, so the sum is what is wanted.
        own, norm = super().unscale_gradients(loss, loss_scale / self.ranks.size if _AVERAGES else loss_scale)
        total, squares = self.ranks.all_reduce(own, norm * norm)
        return total, math.sqrt(squares)

    def _gathered_bytes(self) -> int:
        return sum(each.numel() * (self._gathered_dtype or each.dtype).itemsize for each in self.root.parameters())

    @contextmanager
    def _without_resharding(self) -> Iterator[None]:
        # FSDP itself never reshards the root after a forward.
        blocks = [each for each in self.root.model.modules() if isinstance(each, FSDPModule) and _CAN_STAY_GATHERED]
        for block in blocks:
            block.set_reshard_after_forward(False, recurse=False)
        self._stays_gathered = True
        try:
            yield
        finally:
            self._stays_gathered = False
            for block in blocks:
                block.set_reshard_after_forward(True, recurse=False)
                block.reshard()
            self._sharded.reshard()

    def _place(self) -> None:
        job, mesh = self.job, init_device_mesh(self.hardware.device.type, (self.ranks.size,))
        options: dict[str, Any] = {"mesh": mesh}
        if job.engine.offload != "none":
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=job.device.type.pins_memory)
        if job.device.precision == "bf16":
            # A frozen base is in bf16 already, and the cast would ruin 4-bit weights.
            self._gathered_dtype = None if job.method.freezes_base else torch.bfloat16
            options["mp_policy"] = MixedPrecisionPolicy(self._gathered_dtype, torch.bfloat16, cast_forward_inputs=False)
        for part in self._parts_on_device():
            four_bit = FourBitShards(part)
            ignored: dict[str, Any] = {"ignored_params": four_bit.left_out} if four_bit.left_out else {}
            self._sharded: Any = fully_shard(part, **options, **ignored)
            four_bit.follow(part)
            _reduce_by_summing(self._sharded)

    def _optimizer(self) -> Any:
        return ProxyOptimizer(self) if self.job.trains and self.job.train.optimizer != "adamw" else super()._optimizer()

    def _state_shard(self, parameter: nn.Parameter, kind: str, value: Tensor) -> ParameterShard:
        has_proxies = isinstance(self._adamw, ProxyOptimizer)
        return self._adamw.state_shard(parameter, kind, value) if has_proxies else ParameterShard.of(value)


def _splits_into_blocks(shape: torch.Size, ranks: int) -> bool:
    each = -(-shape[0] // ranks) * math.prod(shape[1:])
    return each % _BLOCK == 0 and shape.numel() - each * (ranks - 1) >= _SMALLEST_QUANTIZED


def _reduce_by_summing(part: Any) -> None:
    # FSDP would ask for ReduceOp.AVG, which Gaudi's hccl lacks.
    if _AVERAGES:
        part.set_force_sum_reduction_for_comms(True)
    elif group := part._get_fsdp_state()._fsdp_param_group:
        group.reduce_scatter_reduce_op = ReduceOp.SUM
