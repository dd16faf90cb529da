"""Intel Gaudi."""

import importlib.util
import os
import sys
from pathlib import Path

from ftpipe.hardware.base import Accelerator, DeviceInfo, ask_torch
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.versions import version_of

# Gaudi 2's. Asking a device would acquire it.
_SMALLEST_MEMORY = 96 << 30
_HABANA_VENDOR = "0x1da3"
_COUNT_HPUS = "import torch, habana_frameworks.torch; print(torch.hpu.device_count() * torch.hpu.is_available())"
_GRAPH_CACHE_MB = 8192
# The bridge's own lists round every product, mean and softmax to bf16, even where a model asks for fp32. These lower
# matrix products only, as CUDA's do.
_AUTOCAST_LISTS = {
    "PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST": Path(__file__).with_name("hpu_autocast") / "bf16.txt",
    "PT_HPU_AUTOCAST_FP32_OPS_LIST": Path(__file__).with_name("hpu_autocast") / "fp32.txt",
}


class Hpu(Accelerator):
    label, noun, visible_variable = "an HPU", "HPU", "HABANA_VISIBLE_MODULES"
    torch_device = "ftpipe.backends.torch.devices.hpu:HpuDevice"
    settings = ("device.compile", "device.cards", "engine.offload")
    precisions = ("fp32", "bf16")
    reads_fp4, needs_static_shapes = False, True
    arithmetic_version = 1
    cache_folder = "hpu-graphs"
    logits_at_once, runtime_bytes = 1 << 25, 2e9

    def find(self) -> DeviceInfo:
        if not self.is_expected():
            return DeviceInfo(obstacle="Intel's Gaudi software (the package habana_frameworks) is not installed")
        visible = os.environ.get(self.visible_variable)
        count = sum(map(_is_habana, Path("/dev/accel").glob("accel[0-9]*")))
        if not count:
            started, answer = ask_torch(_COUNT_HPUS, visible)
            if not started:
                return DeviceInfo(obstacle=f"Intel's Gaudi software does not start ({answer})")
            count = int(answer)
        if not count:
            return DeviceInfo(
                obstacle="the Gaudi driver shows none (see hl-smi, device.cards and HABANA_VISIBLE_MODULES)"
            )
        return DeviceInfo(min(count, len(visible.split(","))) if visible else count, memory=_SMALLEST_MEMORY)

    def is_expected(self) -> bool:
        return importlib.util.find_spec("habana_frameworks") is not None

    def runtime_facts(self) -> list[str | None]:
        return [version_of("habana-torch-plugin"), *map(os.environ.get, _AUTOCAST_LISTS)]

    def set_environment(self, cache: Path | None) -> None:
        is_loaded = "habana_frameworks.torch" in sys.modules
        if is_loaded and os.environ.get("PT_HPU_LAZY_MODE") != "0":
            raise InputError("The HPU bridge was loaded before ftpipe could choose eager mode. Set PT_HPU_LAZY_MODE=0.")
        # transformers reads "unset" as lazy mode, and without autoload it misses the device and remembers that.
        os.environ.update(PT_HPU_LAZY_MODE="0", PT_HPU_AUTOLOAD="1")
        # The bridge reads its lists once, as it is loaded.
        for variable, file in {} if is_loaded else _AUTOCAST_LISTS.items():
            os.environ.setdefault(variable, str(file))
        if cache and "," not in str(cache):
            os.environ.setdefault("PT_HPU_RECIPE_CACHE_CONFIG", f"{cache / self.cache_folder},false,{_GRAPH_CACHE_MB}")


def _is_habana(device: Path) -> bool:
    vendor = Path("/sys/class/accel", device.name, "device", "vendor")
    return vendor.is_file() and vendor.read_text().strip() == _HABANA_VENDOR
