"""Where each tensor is. All lie in main memory, and those whose storage is marked count as being on the card.

`Names` shows Python the card's name in place of "cpu". `Checks` sees every operator, also in the backward pass: it
marks what is computed from marked tensors, and fails where a real card would.
"""

import threading
from contextlib import contextmanager

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode

from tests.cards.simulated import operators
from tests.cards.simulated.catalog import fault
from tests.cards.simulated.machine import CARD

aten = torch.ops.aten
DEVICE, HOST = torch.device(CARD.kind, 0), torch.device("cpu")
# These take tensors from both sides.
_COPIES = {aten.copy_.default, aten._foreach_copy_.default, aten._has_compatible_shallow_copy_type.default}
_INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
_WAITS = {aten._local_scalar_dense.default, aten.nonzero.default, aten.masked_select.default, aten.equal.default}


class Memory:
    used = peak = 0
    fraction = 1.0
    forbids_waiting = False


class _Allocation:
    def __init__(self, size):
        self.size = 0
        if Memory.used + size > CARD.memory * Memory.fraction:
            raise operators.out_of_memory(size)
        self.size = size
        Memory.used += size
        Memory.peak = max(Memory.peak, Memory.used)

    def __del__(self):
        Memory.used -= self.size


class _Call(threading.local):
    # Where the running function was told to put its result, and where tensors made from nothing go meanwhile.
    target = None
    ambient = False


_call = _Call()


def is_on_card(tensor):
    """Call this with torch functions disabled."""
    return hasattr(_plain(tensor).untyped_storage(), "allocation")


def mark(tensor):
    if tensor.device.type == "cpu" and not hasattr(storage := _plain(tensor).untyped_storage(), "allocation"):
        storage.allocation = _Allocation(storage.nbytes())
    return tensor


def _plain(tensor):
    """FSDP's and vmap's tensors wrap the ones that hold the numbers."""
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor if type(tensor) is Tensor else getattr(tensor, "_local_tensor", getattr(tensor, "elem", tensor))


@contextmanager
def placing(target, ambient):
    before = _call.target, _call.ambient
    _call.target, _call.ambient = target, ambient
    try:
        yield
    finally:
        _call.target, _call.ambient = before


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [each for each in value if isinstance(each, Tensor)]
    return found


def _waits(what):
    operators.Counts.waits += 1
    if Memory.forbids_waiting:
        raise RuntimeError(f"called a synchronizing CUDA operation: {what}")


class Checks(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            # It comes back here with the tensors inside.
            return NotImplemented
        with DisableTorchFunction():
            inputs = _tensors((*args, *kwargs.values()))
            sides = [is_on_card(each) for each in inputs]
            if any(sides):
                if not all(sides):
                    _refuse_mixing(operator, inputs, sides)
                if operator in _WAITS or operators.loops_over_groups(operator, inputs):
                    _waits(operator)
                result = operators.on_card(operator, inputs, args, kwargs)
            else:
                result = operator(*args, **kwargs)
            belongs = (any(sides) if inputs else _call.ambient) if _call.target is None else _call.target
            if belongs:
                # A result that shares an input's storage is where that input is.
                storages = [each.untyped_storage() for each, side in zip(inputs, sides, strict=True) if not side]
                for each in _tensors(result if isinstance(result, tuple) else [result]):
                    if not any(each.untyped_storage() is storage for storage in storages):
                        mark(each)
            return result


def _refuse_mixing(operator, inputs, sides):
    if operator in _COPIES or (operator in _INDEXING and sides[0]):
        return
    for number, (tensor, side) in enumerate(zip(inputs, sides, strict=True)):
        is_scalar = tensor.dim() == 0 and not (number == 0 and operator._schema.is_mutable)
        if not side and not is_scalar:
            raise fault(
                f"Expected all tensors to be on the same device, but {operator} found {DEVICE} and cpu "
                f"(a tensor of shape {[*tensor.shape]})"
            )


def _names_the_card(device):
    if isinstance(device, int):
        return True
    kind = torch.device(device).type
    if kind not in ("cpu", "meta", CARD.kind):
        raise fault(f"this machine has no {kind} device")
    return kind == CARD.kind


def _moved(tensor, to_card, *dtype, **options):
    with DisableTorchFunction():
        crosses = is_on_card(tensor) != to_card
        if crosses and not (options.get("non_blocking") and hasattr(tensor.untyped_storage(), "is_locked")):
            _waits("a copy")
    with placing(to_card, to_card):
        if tensor.is_meta:
            return Tensor.to(tensor, HOST, *dtype)
        return Tensor.to(tensor, HOST, *dtype, **{**options, "copy": options.get("copy") or crosses})


def _to(tensor, *args, **options):
    args = [*args]
    if args and isinstance(args[0], Tensor):
        with DisableTorchFunction():
            args[:1] = DEVICE if is_on_card(args[0]) else args[0].device, args[0].dtype
    names_one = args and (args[0] is None or isinstance(args[0], str | torch.device | int))
    device = args.pop(0) if names_one else options.pop("device", None)
    if device is None or str(device) == "meta":
        with placing(None, False):
            return Tensor.to(tensor, device, *args, **options)
    return _moved(
        tensor, _names_the_card(device), *args[:1], **dict(zip(["non_blocking"], args[1:], strict=False)), **options
    )


def _pinned(tensor):
    if CARD.kind != "cuda":
        raise fault("pinning memory needs CUDA")
    copy = tensor.clone()
    copy.untyped_storage().is_locked = True
    return copy


def _refuse_numpy(*_, **__):
    raise fault(f"can't convert {DEVICE} device type tensor to numpy", TypeError)


def _listed(tensor):
    _waits("tolist")
    return tensor.tolist()


def _copied(tensor, memo):
    return mark(Tensor.__deepcopy__(tensor, memo))


_ON_ANY_TENSOR = {
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.cpu: lambda tensor, **options: _moved(tensor, False, **options),
    Tensor.cuda: lambda tensor, *_, **__: _to(tensor, "cuda"),
    Tensor.pin_memory: _pinned,
}
_ON_THE_CARD = {
    Tensor.device.__get__: lambda tensor: DEVICE,
    Tensor.is_cuda.__get__: lambda tensor: CARD.kind == "cuda",
    Tensor.is_cpu.__get__: lambda tensor: False,
    Tensor.get_device: lambda tensor: 0,
    Tensor.numpy: _refuse_numpy,
    Tensor.__array__: _refuse_numpy,
    Tensor.tolist: _listed,
    Tensor.__deepcopy__: _copied,
    Tensor.new_tensor: lambda tensor, data, **options: _made(tensor.new_tensor, [data], {"device": DEVICE, **options}),
    torch.nn.functional.scaled_dot_product_attention: placing(None, True)(operators.attention),
}
_BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
# Most calls are these, so they take a short way.
_SAME_ANYWHERE = {
    Tensor.shape.__get__,
    Tensor.dtype.__get__,
    Tensor.requires_grad.__get__,
    Tensor.size,
    Tensor.__len__,
    Tensor.dim,
}
_PARSERS = {torch.device, torch._C._nn._parse_to}


def _made(function, args, kwargs):
    """Call a function that is told its device."""
    if str(kwargs["device"]) == "meta":
        return function(*args, **kwargs)
    to_card = _names_the_card(kwargs["device"])
    with placing(to_card, to_card):
        result = function(*args, **{**kwargs, "device": HOST})
    if not isinstance(result, Tensor):
        return result
    with DisableTorchFunction():
        if is_on_card(result) == to_card:
            return result
    return _moved(result.detach(), to_card).requires_grad_(result.requires_grad)


class Names(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        # Another dispatch mode passes operators on, whose arguments already hold the real device.
        if function in _SAME_ANYWHERE or type(function) is OpOverload:
            return function(*args, **(kwargs or {}))
        kwargs = kwargs or {}
        if kwargs.get("pin_memory"):
            return _pinned(function(*args, **{**kwargs, "pin_memory": False}))
        if function in _ON_ANY_TENSOR:
            return _ON_ANY_TENSOR[function](*args, **kwargs)
        with DisableTorchFunction():
            on_card = any(map(is_on_card, _tensors(args)))
        if on_card and function in _ON_THE_CARD:
            return _ON_THE_CARD[function](*args, **kwargs)
        if _device.CURRENT_DEVICE and function in _device._device_constructors() and kwargs.get("device") is None:
            # Inside `with torch.device(...)`, whose own mode comes after this one.
            kwargs = {**kwargs, "device": _device.CURRENT_DEVICE}
        if kwargs.get("device") is not None and function not in _PARSERS:
            return _made(function, args, kwargs)
        with placing(None, on_card):
            if function in _BACKWARD:
                # Python code runs inside: backward functions of our own, and checkpointed blocks.
                with self:
                    return redispatch_function(function, types, args, kwargs)
            return function(*args, **kwargs)


def enter():
    """Switch both on for this thread."""
    torch._C._push_on_torch_function_stack(Names())
    torch._C._push_on_torch_dispatch_stack(Checks())


def leave():
    """Switch both off before the thread ends. C++ would drop them later, and abort if Python were exiting by then."""
    torch._C._pop_torch_dispatch_stack(None)
    torch._C._pop_torch_function_stack()
