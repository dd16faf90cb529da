"""The `engine` settings, and the table of engines (single process, DDP, ZeRO and FSDP)."""

from dataclasses import dataclass
from typing import Literal

from ftpipe.hardware.devices import devices_taking
from ftpipe.hardware.settings import OWN_LAUNCHER
from ftpipe.pipeline.setting_declarations import RUNTIME, setting
from ftpipe.pipeline.unused_settings import not_with, only_with


@dataclass(frozen=True)
class EngineType:
    # The engine's `module:Class`, which runs on each rank. Empty for a single process.
    implementation: str = ""
    uses_deepspeed: bool = False
    shards_weights: bool = False
    # The values of engine.offload that the engine supports.
    offloads: tuple[str, ...] = ()


_ZERO = "ftpipe.backends.torch.engines.zero:Zero"
ENGINES = {
    "single": EngineType(),
    "ddp": EngineType("ftpipe.backends.torch.engines.ddp:Ddp"),
    "zero2": EngineType(_ZERO, uses_deepspeed=True, offloads=("optimizer",)),
    "zero3": EngineType(_ZERO, uses_deepspeed=True, shards_weights=True, offloads=("optimizer", "parameters")),
    "fsdp": EngineType("ftpipe.backends.torch.engines.fsdp:Fsdp", shards_weights=True, offloads=("parameters",)),
}
_WITH_RANKS = only_with("engine.name", *(name for name, each in ENGINES.items() if each.implementation))
_OFFLOADING = only_with("engine.name", *(name for name, each in ENGINES.items() if each.offloads))
_SEVERAL_NODES = not_with("engine.nodes", 1, fix="add engine.nodes", except_values=(0,))


@dataclass(frozen=True)
class EngineSettings:
    name: str = setting("single", "Chosen with `engine=`.", RUNTIME, choices=tuple(ENGINES))
    processes_per_node: int | None = setting(
        None,
        "The number of ranks on each node. Unset: one for each GPU, or 2 on a CPU.",
        RUNTIME,
        at_least=1,
        at_most=256,
        needs=[_WITH_RANKS],
    )
    nodes: int = setting(1, "The number of machines that train together.", RUNTIME, at_least=1, needs=[_WITH_RANKS])
    node_rank: int | None = setting(
        None,
        "This machine's index among the nodes, from 0.",
        RUNTIME,
        at_least=0,
        needs=[_WITH_RANKS, _SEVERAL_NODES],
        in_recipes=False,
    )
    rendezvous: str | None = setting(
        None,
        "The address at which the nodes connect: node 0's `HOST:PORT`.",
        RUNTIME,
        needs=[_WITH_RANKS, _SEVERAL_NODES, OWN_LAUNCHER],
        in_recipes=False,
    )
    offload: Literal["none", "optimizer", "parameters"] = setting(
        "none",
        "What to keep in main memory instead of on the GPUs. `optimizer` is the optimizer's state, and `parameters` "
        "is the weights as well.",
        RUNTIME,
        needs=[_OFFLOADING, devices_taking("engine.offload")],
    )

    @property
    def type(self) -> EngineType:
        return ENGINES[self.name]

    @property
    def is_distributed(self) -> bool:
        return bool(self.type.implementation)

    @property
    def uses_deepspeed(self) -> bool:
        return self.type.uses_deepspeed

    @property
    def shards_weights(self) -> bool:
        return self.type.shards_weights

    @property
    def needs_lockstep(self) -> bool:
        """Return whether ranks communicate within each micro-batch, so that all must run the same number of them."""
        return self.uses_deepspeed or self.shards_weights
