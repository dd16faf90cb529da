import math
import os
import sys
from types import ModuleType

import torch

from tests.cards.simulated import gaudi_autocast, machine
from tests.cards.simulated.catalog import fault
from tests.cards.simulated.machine import CARD
from tests.cards.simulated.runtime import COMMON

if machine.AT_TORCHS_IMPORT.get("PT_HPU_LAZY_MODE") != "0":
    raise fault("the bridge was loaded in lazy mode")
if os.environ.get("HABANA_VISIBLE_MODULES") != machine.AT_TORCHS_IMPORT.get("HABANA_VISIBLE_MODULES"):
    raise fault("HABANA_VISIBLE_MODULES changed after torch was imported")
if os.environ.get("PT_HPU_ENABLE_EAGER_JIT_CACHE") == "0":
    raise fault("without the eager cache, every operation compiles anew")
_autocast_rules = gaudi_autocast.register(os.environ)
calls = {"attention": [], "seeds": [], "module": None}


def _set_device(index):
    modules = os.environ.get("HABANA_VISIBLE_MODULES", "0,1,2,3,4,5,6,7").split(",")
    os.environ.setdefault("HLS_MODULE_ID", modules[getattr(index, "index", index) or 0])


def _current_device():
    """Acquire a card. Without HLS_MODULE_ID the bridge takes any free one, whichever are visible."""
    calls["module"] = calls["module"] or os.environ.get("HLS_MODULE_ID", "0")
    if calls["module"] not in os.environ.get("HABANA_VISIBLE_MODULES", calls["module"]).split(","):
        raise fault(f"module {calls['module']} was acquired, which HABANA_VISIBLE_MODULES does not name")
    return 0


def _manual_seed_all(seed):
    calls["seeds"].append(seed)
    torch.default_generator.manual_seed(seed)


torch.hpu = sys.modules["torch.hpu"] = ModuleType("torch.hpu")
vars(torch.hpu).update(
    COMMON,
    set_device=_set_device,
    current_device=_current_device,
    manual_seed_all=_manual_seed_all,
    is_bf16_supported=lambda: True,
    get_device_properties=lambda device=None: "(a string, not an object)",
    memory_reserved=lambda device=None: CARD.memory,
)


@torch.library.custom_op("hpu::dequantize_nf4", mutates_args=())
def _dequantize_nf4(
    packed: torch.Tensor, absmax: torch.Tensor, blocksize: int, out_shape: list[int], out_dtype: torch.dtype
) -> torch.Tensor:
    from bitsandbytes.functional import get_4bit_type

    codes = torch.stack([packed >> 4, packed & 15], 1).flatten()[: math.prod(out_shape)]
    values = get_4bit_type("nf4", "cpu")[codes.long()]
    return (values * absmax.float().repeat_interleave(blocksize)[: len(values)]).to(out_dtype)


@torch._dynamo.register_backend
def hpu_backend(graph, inputs):
    """The real one also begins by tracing the forward and the backward pass into operators."""
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
