"""Keeping libraries from fetching kernels from the Hub, which is native code that the user did not ask for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# bitsandbytes fetches the first when it is imported, and RWKV the second when it is built. Neither has a switch, but
# both do without, and the `kernels` package looks for a kernel only in the folder that LOCAL_KERNELS gives for it.
_WITHOUT_A_SWITCH = ("kernels-community/quantization-bitsandbytes", "kernels-community/rwkv")
_ENVIRONMENT = {
    "USE_HUB_KERNELS": "NO",
    "LOCAL_KERNELS": ":".join(f"{name}={os.devnull}" for name in _WITHOUT_A_SWITCH),
}


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    before = {name: os.environ[name] for name in _ENVIRONMENT if name in os.environ}
    os.environ.update(_ENVIRONMENT)
    try:
        yield
    finally:
        for name in _ENVIRONMENT:
            os.environ.pop(name, None)
        os.environ.update(before)


def use_built_in_kernels(config: Any) -> None:
    """Undo a config.json's choice of attention or expert kernels. Even `flash_attention_2` can mean a download."""
    config._attn_implementation = config._experts_implementation = None
