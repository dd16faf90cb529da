"""The `device` settings: device type, precision, memory and fast paths."""

from dataclasses import dataclass
from typing import Literal

from ftpipe.hardware.devices import DEVICES, devices_taking
from ftpipe.pipeline.applicability import only_with
from ftpipe.pipeline.settings import RUNTIME, Condition, setting

FP32 = Condition("fp32 arithmetic", "in {precision}", "add device.precision=fp32")
OWN_LAUNCHER = Condition("processes that ftpipe starts", "under your own torchrun or srun, which decides it")
ONE_TRIAL_AT_A_TIME = Condition(
    "one trial at a time",
    "on parallel trials, which are each given devices of their own",
    "narrow the devices with CUDA_VISIBLE_DEVICES or HABANA_VISIBLE_MODULES",
)


@dataclass(frozen=True)
class DeviceSettings:
    kind: str = setting("auto", "Chosen with `device=`.", "train", "base", choices=("auto", *DEVICES))
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto",
        "The arithmetic's precision. `auto` is bf16 where the hardware has it, fp16 on a T4 or V100 unless the model's "
        "family overflows in it, and else fp32.",
        "train",
        "base",
    )
    master_weights: bool = setting(
        True,
        "Keep trainable weights and optimizer state in fp32. Without, they are bf16, which halves their memory.",
        "train",
        needs=[only_with("device.precision", "auto", "bf16"), only_with("train.optimizer", "adamw")],
    )
    max_tokens: int | None = setting(
        None, "Tokens in one micro-batch. Unset: what fits the free memory.", RUNTIME, at_least=1
    )
    gradient_checkpointing: bool | Literal["auto"] = setting(
        "auto",
        "Recompute activations to save memory. `auto` does so in as many blocks as the longest row needs.",
        RUNTIME,
    )
    offload_activations: bool | Literal["auto"] = setting(
        "auto",
        "Checkpoint every block, and keep their inputs in main memory. `auto` does so when the longest row needs it.",
        RUNTIME,
        needs=[
            only_with("device.gradient_checkpointing", "auto", True),
            devices_taking("device.offload_activations", except_values=(False,)),
        ],
    )
    fast_paths: bool = setting(True, "Packing, prefix sharing, chunked loss and fused layers.", RUNTIME)
    static_shapes: bool = setting(
        False,
        "Pad rows to a few fixed lengths instead of packing them. Always so on an HPU.",
        RUNTIME,
        needs=[devices_taking("device.static_shapes")],
    )
    compile: bool = setting(
        False,
        "Use torch.compile: on whole blocks with static shapes, else on the fast paths' element-wise work.",
        RUNTIME,
        needs=[only_with("device.fast_paths", True), devices_taking("device.compile")],
    )
    threads: int | None = setting(None, "CPU threads. Unset: the library's choice.", RUNTIME, at_least=1)
    cards: int | list[int] | None = setting(
        None,
        "Which GPUs or HPUs to use, by index: `[0,1]`. Unset: the first visible one, or all under an engine.",
        RUNTIME,
        at_least=0,
        needs=[devices_taking("device.cards"), OWN_LAUNCHER, ONE_TRIAL_AT_A_TIME],
    )
    tf32: bool = setting(
        False,
        "Let fp32 matrix products on a CUDA GPU round to TF32.",
        RUNTIME,
        needs=[devices_taking("device.tf32"), FP32],
    )

    @property
    def card_list(self) -> list[int] | None:
        return [self.cards] if isinstance(self.cards, int) else self.cards
