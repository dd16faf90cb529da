"""An NVIDIA or AMD GPU as a torch device."""

import torch

from ftpipe.backends.torch.devices.base import TorchDevice, is_out_of_memory
from ftpipe.backends.torch.kernels import Kernels, tried_kernels
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.pipeline.errors import InputError, first_line


class CudaDevice(TorchDevice):
    def __init__(self, settings: DeviceSettings, local_rank: int, saves_memory: bool) -> None:
        if not torch.cuda.is_available():
            raise InputError(
                f"There is a CUDA GPU, but torch {torch.__version__} cannot use it; its driver may be too old. "
                "Update the driver or install a matching torch. To train without the GPU, use device=cpu."
            )
        torch.set_float32_matmul_precision("high" if settings.tf32 else "highest")
        # On Hopper and B200, SDPA prefers cuDNN, which builds and keeps a plan for each new shape. Ours seldom repeat.
        torch.backends.cuda.enable_cudnn_sdp(False)
        # A scheduler may show each rank its own GPU only.
        self.device = torch.device("cuda", local_rank if torch.cuda.device_count() > 1 else 0)
        torch.cuda.set_device(self.device)
        try:
            torch.ones(1, device=self.device).add(1).item()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise InputError(
                    f"The {self.name()} is full. End what uses it, or name another in device.cards."
                ) from None
            raise InputError(
                f"torch {torch.__version__} cannot compute on the {self.name()}: {first_line(error)}. It was built for "
                f"{', '.join(torch.cuda.get_arch_list())}. Install a build for this GPU from pytorch.org."
            ) from None

    @staticmethod
    def collective_backend() -> str | None:
        return "nccl" if torch.cuda.is_available() and torch.distributed.is_nccl_available() else None

    def kernels(self, dtype: torch.dtype) -> Kernels:
        try:
            from ftpipe.backends.torch.devices.triton_kernels import KERNELS
        # Triton comes with torch on Linux only, and an installation for another torch can fail in any way.
        except Exception as error:
            self.refused_kernels = {"all": f"Triton cannot be imported: {first_line(error)}"}
            return Kernels()
        kernels, reasons = tried_kernels(KERNELS, self.device, dtype)
        self.refused_kernels = {name: f"Triton's kernel {reason}" for name, reason in reasons.items()}
        return kernels

    def may_have_flash_attention(self) -> bool:
        # NVIDIA's kernel needs Ampere, and builds for Windows lack it.
        is_built = torch.backends.cuda.is_flash_attention_available()
        return is_built and torch.cuda.get_device_capability(self.device)[0] >= 8

    def name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def free_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = total * getattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)(self.device)
        usable = min(free + torch.cuda.memory_reserved(self.device), allowed)
        return int(usable) - torch.cuda.memory_allocated(self.device)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)
