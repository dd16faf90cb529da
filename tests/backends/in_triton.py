"""Run with Triton on the path and no GPU: compiles our kernels for the GPUs named, or without any, interprets them."""

import json
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from ftpipe.backends.torch.devices.triton_kernels import KERNELS
from ftpipe.backends.torch.kernels import trial_arguments, tried_kernels


def compiled_for(gpu):
    """Call each kernel as a run would, with a compilation in place of each launch. Return the binaries' sizes."""
    is_nvidias = gpu.startswith("sm_")
    target = GPUTarget("cuda", int(gpu[3:]), 32) if is_nvidias else GPUTarget("hip", gpu, 64)
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: gpu, get_current_stream=lambda device: 0, get_current_target=lambda: target
        )
    )
    sizes, dtype = {}, torch.float16 if gpu == "sm_75" else torch.bfloat16

    def compile_only(kernel, grid):
        def launch(*arguments, **options):
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            sizes[compiled.name] = len(compiled.asm["cubin" if is_nvidias else "hsaco"])

        return launch

    JITFunction.__getitem__ = compile_only
    for name, calls in trial_arguments().items():
        for arguments in calls:
            getattr(KERNELS, name)(*(each.to(dtype) if _is_floats(each) else each for each in arguments))
    return sizes


def _is_floats(argument):
    return isinstance(argument, torch.Tensor) and argument.is_floating_point()


def refusals():
    """The interpreter computes with NumPy, which has no bf16."""
    return [tried_kernels(KERNELS, torch.device("cpu"), dtype)[1] for dtype in (torch.float32, torch.float16)]


if __name__ == "__main__":
    gpus = sys.argv[1:]
    print(json.dumps({gpu: compiled_for(gpu) for gpu in gpus} if gpus else refusals()))
