"""The `device` settings: device type, precision, memory and fast paths."""

from dataclasses import dataclass
from typing import Literal

from ftpipe.hardware.devices import DEVICES, devices_taking
from ftpipe.pipeline.setting_declarations import RUNTIME, Condition, setting
from ftpipe.pipeline.unused_settings import only_with

FP32 = Condition("fp32 arithmetic", "in {precision}", "add device.precision=fp32")
OWN_LAUNCHER = Condition("processes that ftpipe starts", "under your own torchrun or srun, which decides it")
ONE_TRIAL_AT_A_TIME = Condition(
    "one trial at a time",
    "on parallel trials, which are each given devices of their own",
    "narrow the devices with CUDA_VISIBLE_DEVICES or HABANA_VISIBLE_MODULES",
)


@dataclass(frozen=True)
class DeviceSettings:
    kind: str = setting("auto", "Chosen with `device=`.", "train", choices=("auto", *DEVICES))
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto",
        "The precision to compute in. `auto` picks bf16 if the hardware has it. On a T4 or V100 it picks fp16, unless "
        "the model's family overflows in fp16. Otherwise it picks fp32.",
        "train",
    )
    master_weights: bool = setting(
        True,
        "Keep the trainable weights and the optimizer's state in fp32. If false, they are in bf16, which halves their "
        "memory.",
        "train",
        needs=[only_with("device.precision", "auto", "bf16"), only_with("train.optimizer", "adamw")],
    )
    max_tokens: int | None = setting(
        None, "The most tokens in one micro-batch. Unset: as many as fit in the free memory.", RUNTIME, at_least=1
    )
    gradient_checkpointing: bool | Literal["auto"] = setting(
        "auto",
        "Recompute activations in the backward pass to save memory. `auto` does so in just enough blocks for the "
        "longest row to fit.",
        RUNTIME,
    )
    offload_activations: bool | Literal["auto"] = setting(
        "auto",
        "Checkpoint every block, and keep the blocks' inputs in main memory. `auto` does so if the longest row would "
        "not fit otherwise.",
        RUNTIME,
        needs=[
            only_with("device.gradient_checkpointing", "auto", True),
            devices_taking("device.offload_activations", except_values=(False,)),
        ],
    )
    fast_paths: bool = setting(True, "Use packing, prefix sharing, the chunked loss and fused layers.", RUNTIME)
    static_shapes: bool = setting(
        False,
        "Pad rows to a few fixed lengths instead of packing them. An HPU always does this.",
        RUNTIME,
        needs=[devices_taking("device.static_shapes")],
    )
    compile: bool = setting(
        False,
        "Use torch.compile. With static shapes it compiles whole blocks, and otherwise only the fast paths' "
        "element-wise operations.",
        RUNTIME,
        needs=[only_with("device.fast_paths", True), devices_taking("device.compile")],
    )
    threads: int | None = setting(
        None, "The number of CPU threads. Unset: the tensor library's default.", RUNTIME, at_least=1, at_most=1024
    )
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
