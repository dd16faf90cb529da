from dataclasses import dataclass
from typing import Literal

from ftpipe.pipeline.settings import RUNTIME, setting

_WITH_RANKS = {"engine.name": ("ddp", "zero2", "zero3", "fsdp")}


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
