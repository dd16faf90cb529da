"""A machine with a card and no network. Libraries are changed only as they are imported, as late as on a real one."""

import ctypes
import ipaddress
import os
import re
import socket
import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from tests.cards.simulated.catalog import fault, simulated_card

CARD = simulated_card()
AT_TORCHS_IMPORT = {}


def install():
    sys.addaudithook(_refuse_the_network)
    sys.meta_path.insert(0, _Hooks)
    _show_the_build()
    if CARD.kind == "cuda" and not CARD.hip:
        load = ctypes.CDLL

        class Library(load):
            def __new__(cls, name, *more, **options):
                return _driver() if name == "libcuda.so.1" else load(name, *more, **options)

        ctypes.CDLL = Library


def visible_cards():
    names = ["HABANA_VISIBLE_MODULES"] if CARD.kind == "hpu" else ["CUDA_VISIBLE_DEVICES"]
    # HIP reads CUDA's variable only where its own is unset.
    chosen = next(
        (os.environ[name] for name in ["HIP_VISIBLE_DEVICES"] * bool(CARD.hip) + names if name in os.environ), None
    )
    every = [str(number) for number in range(CARD.count)]
    return every if chosen is None else [each for each in chosen.split(",") if each in every]


def _refuse_the_network(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    with suppress(ValueError):
        if ipaddress.ip_address(host).is_loopback:
            return
    if host not in (None, "localhost", socket.gethostname()):
        raise fault(f"a request to {host}", ConnectionError)


def _driver():
    def answer(value):
        def call(place, *arguments):
            place._obj.value = value(*arguments)
            return 0

        return call

    return SimpleNamespace(
        cuInit=lambda flags: 0 if visible_cards() else 100,
        cuDeviceGetAttribute=answer(
            lambda attribute, device: dict(zip((75, 76), CARD.generation, strict=True))[attribute]
        ),
        cuDeviceGetCount=answer(lambda: len(visible_cards())),
        cuDeviceTotalMem_v2=answer(lambda device: CARD.memory),
    )


def _show_the_build():
    read_text = Path.read_text

    def as_built_for_the_card(path, *arguments, **options):
        text = read_text(path, *arguments, **options)
        if path.parts[-2:] == ("torch", "version.py"):
            return re.sub(r"^(cuda|hip)\b(.*= ).*", lambda m: f"{m[1]}{m[2]}{getattr(CARD, m[1])!r}", text, flags=re.M)
        return text

    Path.read_text = as_built_for_the_card


def _torch(load):
    AT_TORCHS_IMPORT.update(os.environ)
    load()
    from tests.cards.simulated import runtime

    runtime.install()
    if CARD.kind == "hpu" and os.environ.get("PT_HPU_AUTOLOAD") == "1":
        import habana_frameworks.torch  # noqa: F401


def _bitsandbytes(load):
    import torch

    # Its CPU library does the arithmetic.
    with mock.patch.object(torch.cuda, "is_available", lambda: False), mock.patch.object(torch.version, "hip", None):
        load()
    from tests.cards.simulated import operators

    operators.add_paging(sys.modules["bitsandbytes.functional"])


def _bitsandbytes_on_a_server_cpu(load):
    """Most machines with a card have AVX512-BF16, on which this module asks the Hub for a kernel."""
    with mock.patch("bitsandbytes.functional.has_avx512bf16", lambda: True):
        load()


class _Hooks:
    AROUND = {  # noqa: RUF012
        "torch": _torch,
        "bitsandbytes": _bitsandbytes,
        "bitsandbytes.backends.cpu.ops": _bitsandbytes_on_a_server_cpu,
    }

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name not in cls.AROUND or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: cls.AROUND[name](lambda: execute(module))
        return spec
