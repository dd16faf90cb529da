"""The `method` settings."""

from dataclasses import dataclass
from typing import Literal

from ftpipe.pipeline.settings import setting

ADAPTER_METHODS = ("lora", "qlora", "dora")
_WITH_ADAPTER = {"method.name": ADAPTER_METHODS}


@dataclass(frozen=True)
class MethodSettings:
    name: Literal["lora", "qlora", "dora", "full", "osft"] = setting("lora", "Chosen with `method=`.", "train")
    rank: int = setting(16, "The adapter's rank.", "train", at_least=1, needs=_WITH_ADAPTER)
    alpha: float = setting(32.0, "The adapter is scaled by alpha / rank.", "train", above=0, needs=_WITH_ADAPTER)
    rslora: bool = setting(False, "Scale by alpha / √rank instead (rsLoRA).", "train", needs=_WITH_ADAPTER)
    dropout: float = setting(0.0, "Dropout on the adapter's input.", "train", at_least=0, below=1, needs=_WITH_ADAPTER)
    targets: list[str] | None = setting(
        None,
        "Layers to adapt, by the end of their names: `[q_proj,v_proj]`. Unset: all linear layers of the blocks.",
        "train",
        needs={"method.name": (*ADAPTER_METHODS, "osft")},
    )
    modules_to_save: list[str] | None = setting(
        None,
        "Modules to train in full beside the adapter, and to store in it: `[embed_tokens,lm_head]`.",
        "train",
        needs=_WITH_ADAPTER,
    )
    double_quant: bool = setting(
        True,
        "Quantize the quantization constants too.",
        "train",
        needs={"method.name": ("qlora",), "device.kind": ("auto", "cpu", "cuda", "hpu")},
    )
    unfreeze_rank_ratio: float = setting(
        0.25,
        "The share of each weight's singular directions that trains, from the smallest up.",
        "train",
        at_least=0,
        at_most=1,
        needs={"method.name": ("osft",)},
    )

    @property
    def has_adapter(self) -> bool:
        return self.name in ADAPTER_METHODS
