"""The device seam: what the rest of ftpipe asks about a type of device."""

import os
import subprocess
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ftpipe.models.quantized import FourBitFormat
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.reporting import count


@dataclass(frozen=True)
class DeviceInfo:
    # How many accelerators are visible.
    count: int = 0
    # Why the device cannot be used. It completes "needs a CUDA GPU, but ...".
    obstacle: str = ""
    has_bf16: bool = True
    # The first accelerator's memory in bytes, if the driver tells.
    memory: int | None = None
    # Whether fp16 is much faster than fp32, as it is with tensor cores.
    has_fp16: bool = False


class DeviceType(ABC):
    # How messages name it: "a CPU".
    label: str
    framework = "torch"
    # The `module:Class` of its torch half, if its framework is torch.
    torch_device = ""
    # The settings that it takes, of those that only some devices have a use for.
    settings: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ("fp32", "bf16", "fp16")
    optimizers: tuple[str, ...] = ("adamw",)
    four_bit_format: FourBitFormat = "bitsandbytes"
    reads_fp4 = True
    # It compiles a graph for each shape, so rows are padded to a few fixed lengths.
    needs_static_shapes = False
    pins_memory = False
    # Raised when its 16-bit arithmetic is corrected, so that cached losses, answers and log-probabilities are dropped.
    arithmetic_version = 0
    # Training has no fused attention, so each block keeps its matrix of scores for the backward pass.
    keeps_attention_scores = False
    # A folder in the cache that its runtime fills.
    cache_folder: str | None = None
    # Each micro-batch reads all the weights, so larger ones are faster. Past this size the gain is too small.
    enough_tokens: int
    # The same for the answers that are generated together, where their cache fits.
    answers_at_once = 64
    # The memory that the chunked loss works in, and how many logits it computes at once.
    logits_bytes, logits_at_once = 1 << 27, 1 << 23
    # The memory that is taken before any model is loaded.
    runtime_bytes = 550e6
    # The share of its best matrix product's speed that training reaches, as the benchmarks show it.
    efficiency = 0.35

    @abstractmethod
    def find(self) -> DeviceInfo:
        """Look for the device, without importing torch."""

    def largest_budget(self, precision: str) -> int:
        return self.enough_tokens

    def is_expected(self) -> bool:
        """Return whether this machine is set up for the device, so that `device=auto` looks for it."""
        return False

    def why_picked(self, found: DeviceInfo) -> str:
        return f"found {self.label}"

    def runtime_facts(self) -> list[str | None]:
        """Return what decides its arithmetic beside its name and the tensor library's version."""
        return []

    def set_environment(self, cache: Path | None) -> None:  # noqa: B027
        """Set the variables that its runtime reads when it is first imported."""


class Accelerator(DeviceType):
    """A device with its own memory, of which a machine can have several."""

    noun: str
    # The environment variable that lists the visible ones.
    visible_variable: str
    enough_tokens, logits_bytes, answers_at_once = 16384, 2 << 30, 256

    def why_picked(self, found: DeviceInfo) -> str:
        return f"found {count(found.count, self.noun)}"

    def show_only(self, indices: list[int], variable: str | None = None) -> None:
        """Hide all other devices from this process and its children."""
        variable = variable or self.visible_variable
        # A scheduler may have hidden some already. Indices count within the rest, also in a sweep's later trials.
        allowed = os.environ.setdefault(f"FTPIPE_{variable}", os.environ.get(variable, "all"))
        names = None if allowed == "all" else [name for name in allowed.split(",") if name]
        if names is not None and max(indices) >= len(names):
            raise InputError(f"device.cards names device {max(indices)}, but {variable} allows only {len(names)}.")
        wanted = ",".join(str(index) if names is None else names[index] for index in indices)
        if _has_opened_a_driver() and not f"{os.environ.get(variable, '0')},".startswith(f"{wanted},"):
            raise InputError(f"device.cards cannot change once a process has used {self.label}. Start a new command.")
        os.environ[variable] = wanted


@cache
def ask_torch(script: str, *visible: str | None) -> tuple[bool, str]:
    """Run a script in a process of its own, and return whether it succeeded and its last line.

    A device's runtime cannot be unloaded, and importing it takes seconds. So each script runs once for each choice
    of `visible` devices.
    """
    environment = {**os.environ, "PT_HPU_LAZY_MODE": "0"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    lines = (done.stderr if done.returncode else done.stdout).strip().splitlines()
    return not done.returncode, lines[-1] if lines else "no message"


def _has_opened_a_driver() -> bool:
    descriptors = Path("/proc/self/fd").glob("*")
    drivers = "/dev/nvidia", "/dev/kfd", "/dev/accel"
    return any(path.exists() and str(path.resolve()).startswith(drivers) for path in descriptors)
