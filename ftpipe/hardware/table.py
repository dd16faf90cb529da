"""The device types, by the name that `device=` takes. `auto` looks for them in this order."""

from ftpipe.hardware.base import Accelerator, DeviceType
from ftpipe.hardware.cpu import Cpu
from ftpipe.hardware.cuda import Cuda
from ftpipe.hardware.hpu import Hpu
from ftpipe.hardware.mlx import Mlx

DEVICES: dict[str, DeviceType] = {"cpu": Cpu(), "cuda": Cuda(), "hpu": Hpu(), "mlx": Mlx()}
# Every machine has this one.
FALLBACK = "cpu"
ACCELERATORS = {name: each for name, each in DEVICES.items() if isinstance(each, Accelerator)}
BITSANDBYTES_DEVICES = tuple(name for name, each in DEVICES.items() if each.four_bit_format == "bitsandbytes")


def devices_taking(key: str) -> dict[str, tuple[str, ...]]:
    """Return the `needs` of a setting that only some devices have a use for."""
    return {"device.kind": ("auto", *(name for name, each in DEVICES.items() if key in each.settings))}
