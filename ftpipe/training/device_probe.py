"""The device check's row, what is recorded as a model runs it, and how two such records are compared."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftpipe.training.batching.prefix_tree import Ids

Floats = NDArray[np.float32]
# In a trace, these stand for the modules before the first block and after the decoder. Families name them differently.
EMBEDDINGS, HEAD = "<embeddings>", "<head>"
WEIGHT_GRADIENT = "gradient"
# Tokens are judged in groups of neighbours, so that a fault at late positions is not diluted by the early ones.
_GROUPS, _TOKENS_IN_A_GROUP = 8, 16


@dataclass(frozen=True)
class DeviceProbe:
    """One row, and the slice of the model that it passes through."""

    # The last token is only a label.
    ids: Ids
    # The position that the first token is given. It is above zero where the run's rows are longer than this one.
    first_position: int
    # The numbers of the blocks that run. The others pass their input on unchanged.
    blocks: list[int]
    loss_scale: float

    @property
    def length(self) -> int:
        return len(self.ids) - 1

    @property
    def places(self) -> Ids:
        """Return the tokens that predict a label, and whose activations are recorded."""
        return np.unique(np.linspace(0, self.length - 1, _GROUPS * _TOKENS_IN_A_GROUP).astype(np.int64))


@dataclass
class Trace:
    """What a model computed for a probe. Modules go by their names within the decoder."""

    loss: float = 0.0
    # These two have a row for each of the probe's places. Outputs stand in the order in which their modules finished.
    outputs: dict[str, Floats] = field(default_factory=dict)
    input_gradients: dict[str, Floats] = field(default_factory=dict)
    # An even sample of each trainable weight's gradient.
    weight_gradients: dict[str, Floats] = field(default_factory=dict)
    # Each LoRA layer's down matrix times its scale, from which the host works out the up matrix's gradient.
    adapters: dict[str, Floats] = field(default_factory=dict)


class Quantity(NamedTuple):
    module: str
    # The words for what of the module is compared.
    what: str
    is_gradient: bool


class Deviation(NamedTuple):
    """How far a quantity lies from the exact one, relative to its size."""

    # The median over the worst group of tokens. Rounding can send a few tokens to other experts; a fault hits most.
    worst: float
    # The root mean square over all tokens.
    overall: float
    # The first and the last position of the worst group.
    positions: tuple[int, int] | None = None


def deviations(trace: Trace, exact: Trace, probe: DeviceProbe) -> Iterator[tuple[Quantity, Deviation]]:
    """Compare what both traces hold, in the order of computing it. A fault shows first in the module that has it."""
    positions = probe.places + probe.first_position
    for name, values in exact.outputs.items():
        if name in trace.outputs:
            yield Quantity(name, "output", False), _by_token(trace.outputs[name], values, positions)
    loss = abs(trace.loss - exact.loss) / max(exact.loss, 1)
    yield Quantity(HEAD, "loss", False), Deviation(loss, loss)
    for name, values in exact.input_gradients.items():
        if name in trace.input_gradients:
            yield Quantity(name, "input gradient", True), _by_token(trace.input_gradients[name], values, positions)
    sizes = {name: float(np.linalg.norm(values)) for name, values in exact.weight_gradients.items()}
    for name, size in sizes.items():
        # A gradient that is zero in theory is all rounding, so small ones are measured against a typical one.
        size = max(size, 0.1 * float(np.median(list(sizes.values()))), 1e-12)
        error = float(np.linalg.norm(trace.weight_gradients[name] - exact.weight_gradients[name])) / size
        yield Quantity(name, WEIGHT_GRADIENT, True), Deviation(error, error)


def _by_token(values: Floats, exact: Floats, positions: Ids) -> Deviation:
    sizes = np.linalg.norm(exact, axis=1)
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.linalg.norm(values - exact, axis=1) / np.maximum(sizes, 0.1 * np.median(sizes) + 1e-12)
    if not np.isfinite(errors).all():
        return Deviation(np.inf, np.inf)
    groups = np.array_split(np.arange(len(errors)), max(len(errors) // _TOKENS_IN_A_GROUP, 1))
    worst = max(groups, key=lambda group: float(np.median(errors[group])))
    span = int(positions[worst[0]]), int(positions[worst[-1]])
    return Deviation(float(np.median(errors[worst])), float(np.sqrt(np.mean(errors**2))), span)
