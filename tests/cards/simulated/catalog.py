"""The cards that can be simulated, and the environment in which a new process has one."""

import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from tests.support import ROOT

_HERE = Path(__file__).parent
# The variables that name the files with a Gaudi's autocast rules.
LOWER_LIST, FP32_LIST = "PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST", "PT_HPU_AUTOCAST_FP32_OPS_LIST"


@dataclass(frozen=True)
class Card:
    # What torch calls it.
    kind: str
    name: str
    memory: int
    # CUDA's compute capability.
    generation: tuple[int, int] = (0, 0)
    # The flash attention operator of torch's build: "right", "missing", or "top-left", whose mask is misaligned.
    flash: str = "missing"
    # What the installed torch was built for.
    cuda: str | None = None
    hip: str | None = None
    oldest_generation: tuple[int, int] = (0, 0)
    count: int = 1


CARDS = {
    "h100": Card("cuda", "Simulated H100", 80 << 30, (9, 0), "right", cuda="13.0", oldest_generation=(7, 5)),
    "t4": Card("cuda", "Simulated T4", 15 << 30, (7, 5), "right", cuda="13.0", oldest_generation=(7, 5)),
    "v100": Card("cuda", "Simulated V100", 16 << 30, (7, 0), "right", cuda="12.6", oldest_generation=(5, 0)),
    "mi300": Card("cuda", "Simulated MI300X", 192 << 30, (9, 4), "right", hip="7.1"),
    "gaudi": Card("hpu", "Simulated GAUDI2", 96 << 30, count=2),
}


def environment(name, faults, **changes):
    """Return the variables that give a process, and all that it starts, this card. Faults are listed in `faults`."""
    card = replace(CARDS[name], **changes)
    paths = [_HERE / "startup", *([_HERE / "gaudi"] if card.kind == "hpu" else []), ROOT]
    return {
        **{key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")},
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "SIMULATED_CARD": json.dumps(asdict(card)),
        "SIMULATED_FAULTS": str(faults),
    }


def simulated_card():
    """Return this process's card, or None outside a simulation."""
    described = json.loads(os.environ.get("SIMULATED_CARD", "null"))
    return described and Card(**{k: tuple(v) if isinstance(v, list) else v for k, v in described.items()})


def fault(text, kind=RuntimeError):
    """Return an error to raise. It is also written down, since libraries and the self-check swallow errors."""
    with Path(os.environ["SIMULATED_FAULTS"]).open("a") as file:
        file.write(f"{text}\n")
    return kind(text)
