"""What torch offers beside tensors when it has a card: `torch.cuda`, autocast, generators, collectives, compiling."""

import threading
from contextlib import nullcontext
from functools import wraps
from types import SimpleNamespace

import torch
from torch import distributed
from torch.utils import checkpoint

from tests.cards.simulated import placement
from tests.cards.simulated.catalog import fault
from tests.cards.simulated.machine import CARD, visible_cards
from tests.cards.simulated.placement import Memory


class Event:
    def __init__(self, *_, **__):
        pass

    record = wait = synchronize = __init__

    def query(self):
        return True


class Stream(Event):
    """The CPU does everything in order, so nothing has to wait."""

    wait_stream = wait_event = __exit__ = __enter__ = Event.__init__

    def is_capturing(self):
        return False

    def record_event(self, event=None):
        return event or Event()


def _reset_peak(device=None):
    Memory.peak = Memory.used


# What `torch.cuda` and `torch.hpu` have in common.
COMMON = {
    "is_available": lambda: bool(visible_cards()),
    "is_initialized": lambda: True,
    "device_count": lambda: len(visible_cards()),
    "get_device_name": lambda device=None: CARD.name,
    "synchronize": lambda *_: None,
    "mem_get_info": lambda device=None: (CARD.memory - Memory.used, CARD.memory),
    "memory_allocated": lambda device=None: Memory.used,
    "max_memory_allocated": lambda device=None: Memory.peak,
    "reset_peak_memory_stats": _reset_peak,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    "manual_seed": torch.default_generator.manual_seed,
    "manual_seed_all": torch.default_generator.manual_seed,
    "device": lambda device: nullcontext(),
    "Event": Event,
    "Stream": Stream,
    "stream": lambda stream: nullcontext(),
    "current_stream": lambda device=None: Stream(),
    "default_stream": lambda device=None: Stream(),
}


def install():
    if CARD.kind == "cuda":
        _install_cuda()
    torch.accelerator.is_available = lambda: not torch.compiler.is_compiling()
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device(CARD.kind)
    torch.accelerator.current_stream = lambda device=None: Stream()
    torch.accelerator.current_device_index = lambda: 0
    torch.Tensor.record_stream = lambda tensor, stream: None
    _autocast_on_the_cpu()
    _generators()
    _compiling()
    _ddp_buckets_on_the_card()
    # Torch saves some tensors from inside a function, where `Names` is off, and compares their devices later.
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda tensor: {"kind": (tensor.shape, tensor.dtype)}
    _in_every_thread()
    placement.enter()


def _in_every_thread():
    bootstrap = threading.Thread._bootstrap_inner

    def with_the_card(thread):
        placement.enter()
        try:
            bootstrap(thread)
        finally:
            placement.leave()

    # tqdm's monitor has no tensors, and wakes as Python exits, when it is too late to leave.
    threading.Thread._bootstrap_inner = lambda thread: (bootstrap if thread.name == "tqdm_monitor" else with_the_card)(
        thread
    )


def _install_cuda():
    torch.version.cuda, torch.version.hip = CARD.cuda, CARD.hip
    major, minor = CARD.generation
    properties = SimpleNamespace(name=CARD.name, major=major, minor=minor, total_memory=CARD.memory)
    properties.gcnArchName = f"gfx{major}{minor}2"
    # In kHz and bits. transformers picks the experts' kernel by them.
    properties.memory_clock_rate, properties.memory_bus_width = 2_619_000, 5120
    torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop = lambda message: 0, lambda: 0
    vars(torch.cuda).update(
        COMMON,
        current_device=lambda: 0,
        set_device=lambda device: None,
        empty_cache=lambda: None,
        memory_reserved=COMMON["memory_allocated"],
        get_device_capability=lambda device=None: CARD.generation,
        get_device_properties=lambda device=None: properties,
        get_arch_list=lambda: [f"sm_{max(CARD.generation, CARD.oldest_generation)[0]}{CARD.oldest_generation[1]}"],
        is_bf16_supported=lambda including_emulation=True: including_emulation or major >= 8,
        is_current_stream_capturing=lambda: False,
        get_per_process_memory_fraction=lambda device=None: Memory.fraction,
        set_per_process_memory_fraction=lambda fraction, device=None: setattr(Memory, "fraction", fraction),
        set_sync_debug_mode=lambda mode: setattr(Memory, "forbids_waiting", mode == "error"),
    )
    torch.backends.cuda.is_flash_attention_available = lambda: CARD.flash != "missing"
    distributed.is_nccl_available = lambda: True
    collectives_over_gloo("nccl")


def collectives_over_gloo(name):
    """The tensors are really the CPU's, so gloo carries them. The card's backend must still have been asked for."""
    start = distributed.init_process_group

    def init_process_group(backend, *arguments, **options):
        if f"{CARD.kind}:{name}" not in backend and visible_cards():
            raise fault(f"No backend type associated with device type {CARD.kind}")
        start(f"cpu:gloo,{CARD.kind}:gloo", *arguments, **options)

    distributed.init_process_group = init_process_group


def _ddp_buckets_on_the_card():
    """DDP makes its buckets in C++, where the parameters' device still has the CPU's name."""
    ddp = torch.nn.parallel.DistributedDataParallel
    for name in ("_ddp_init_helper", "_pre_forward"):
        setattr(ddp, name, placement.placing(None, True)(getattr(ddp, name)))


def _autocast_on_the_cpu():
    def on_the_cpu(function, place):
        @wraps(function)
        def call(*args, **kwargs):
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            if kwargs.get("device_type") == CARD.kind:
                kwargs["device_type"] = "cpu"
            if args[place : place + 1] == (CARD.kind,):
                args = (*args[:place], "cpu", *args[place + 1 :])
            return function(*args, **kwargs)

        return call

    torch.autocast.__init__ = on_the_cpu(torch.autocast.__init__, 1)
    torch.is_autocast_enabled = on_the_cpu(torch.is_autocast_enabled, 0)
    torch.get_autocast_dtype = on_the_cpu(torch.get_autocast_dtype, 0)


def _generators():
    real = torch.Generator

    class AnyGenerator(type(real)):
        def __instancecheck__(cls, instance):
            return isinstance(instance, real)

    class Generator(real, metaclass=AnyGenerator):
        def __new__(cls, device="cpu"):
            if torch.device(device).type == "hpu":
                raise fault("Device type HPU is not supported for torch.Generator() api.")
            return real()

    torch.Generator = Generator


def _compiling():
    real = torch.compile

    def compile(function=None, *, backend="inductor", **options):
        if function is None:
            return lambda function: compile(function, backend=backend, **options)
        # Dynamo traces for real, with the CPU's names. No code is generated.
        compiled = real(function, backend="aot_eager" if backend == "inductor" else backend, **options)

        @wraps(function)
        def call(*args, **kwargs):
            if backend == "inductor" and CARD.kind == "hpu":
                raise fault(f"{function.__name__} asks for Inductor, which an HPU lacks")
            with torch._C.DisableTorchFunction(), placement.placing(None, True):
                return compiled(*args, **kwargs)

        return call

    torch.compile = compile
