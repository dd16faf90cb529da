"""The methods, by the name that `method=` takes."""

from ftpipe.hardware.devices import DEVICES
from ftpipe.methods.base import Method
from ftpipe.methods.full import Full
from ftpipe.methods.lora import Dora, Lora, QLora
from ftpipe.methods.osft import Osft
from ftpipe.models.quantization import FourBitFormat

METHODS: dict[str, type[Method]] = {
    "lora": Lora,
    "qlora": QLora,
    "dora": Dora,
    "full": Full,
    "osft": Osft,
}


def four_bit_format_of(method: str, device: str) -> FourBitFormat | None:
    """Return the format that this method quantizes the base to on this device, if it does."""
    return DEVICES[device].four_bit_format if METHODS[method].quantizes_base else None
