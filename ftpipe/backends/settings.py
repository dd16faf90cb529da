from dataclasses import dataclass
from typing import Literal

from ftpipe.pipeline.settings import RUNTIME, setting

_ON_TORCH = {"device.kind": ("auto", "cpu", "cuda", "hpu")}
_WITH_RANKS = {"engine.name": ("ddp", "zero2", "zero3", "fsdp")}


@dataclass(frozen=True)
class DeviceSettings:
    kind: Literal["auto", "cpu", "cuda", "hpu", "mlx"] = setting("auto", "Chosen with `device=`.", "train")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto",
        "The arithmetic's precision. `auto` is bf16 where the hardware has it, fp16 on a T4 or V100, and else fp32.",
        "train",
    )
    master_weights: bool = setting(
        True,
        "Keep trainable weights and optimizer state in fp32. Without, they are bf16, which halves their memory.",
        "train",
        needs={"device.precision": ("auto", "bf16"), "train.optimizer": ("adamw",)},
    )
    max_tokens: int | None = setting(
        None, "Tokens in one micro-batch. Unset: what fits the free memory.", RUNTIME, at_least=1
    )
    gradient_checkpointing: bool | Literal["auto"] = setting(
        "auto", "Recompute activations to save memory. `auto` does so when the longest row needs it.", RUNTIME
    )
    fast_paths: bool = setting(True, "Packing, prefix sharing, chunked loss and fused layers.", RUNTIME)
    static_shapes: bool = setting(
        False,
        "Pad rows to a few fixed lengths instead of packing them. Always so on an HPU.",
        RUNTIME,
        needs={"device.kind": ("auto", "cpu", "cuda")},
    )
    compile: bool = setting(
        False,
        "Use torch.compile: on whole blocks with static shapes, else on the fast paths' element-wise work.",
        RUNTIME,
        needs={"device.fast_paths": (True,), **_ON_TORCH},
    )
    threads: int | None = setting(None, "CPU threads. Unset: the library's choice.", RUNTIME, at_least=1)
    cards: int | list[int] | None = setting(
        None,
        "Which cards to use, by index: `[0,1]`. Unset: the first visible one, or all under an engine.",
        RUNTIME,
        at_least=0,
        needs={"device.kind": ("auto", "cuda", "hpu")},
    )
    tf32: bool = setting(
        False,
        "Let fp32 matrix products on a CUDA card round to TF32.",
        RUNTIME,
        needs={"device.kind": ("auto", "cuda")},
    )

    @property
    def card_list(self) -> list[int] | None:
        return [self.cards] if isinstance(self.cards, int) else self.cards


@dataclass(frozen=True)
class EngineSettings:
    name: Literal["single", "ddp", "zero2", "zero3", "fsdp"] = setting("single", "Chosen with `engine=`.", RUNTIME)
    processes_per_node: int | None = setting(
        None, "Ranks on this node. Unset: one for each card, or 2 on a CPU.", RUNTIME, at_least=1, needs=_WITH_RANKS
    )
    nodes: int = setting(1, "How many machines take part.", RUNTIME, at_least=1, needs=_WITH_RANKS)
    node_rank: int | None = setting(
        None, "This machine's number among them, from 0.", RUNTIME, at_least=0, needs=_WITH_RANKS, in_recipes=False
    )
    rendezvous: str | None = setting(
        None, "Where the nodes meet: node 0's `HOST:PORT`.", RUNTIME, needs=_WITH_RANKS, in_recipes=False
    )
    offload: Literal["none", "optimizer", "parameters"] = setting(
        "none",
        "What to keep in main memory instead of on the cards: the optimizer's state, or the weights as well.",
        RUNTIME,
        needs={"engine.name": ("zero2", "zero3", "fsdp"), "device.kind": ("auto", "cuda", "hpu")},
    )

    @property
    def uses_deepspeed(self) -> bool:
        return self.name in ("zero2", "zero3")

    @property
    def shards_weights(self) -> bool:
        return self.name in ("zero3", "fsdp")

    @property
    def needs_lockstep(self) -> bool:
        """Whether ranks exchange tensors within each pass, and so must all make the same number of them."""
        return self.uses_deepspeed or self.shards_weights
