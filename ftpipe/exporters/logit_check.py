"""Checks an export by comparing its logits with the trained model's, through their KL divergence."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftpipe.models.loading import OUT_OF_MEMORY
from ftpipe.pipeline.errors import FtpipeError, first_line

Logits = NDArray[np.floating[Any]]
Check = dict[str, Any]
PASSED, FAILED, NOT_RUN = "passed", "failed", "not run"
# In nats per token, by the run's precision. The stored logits carry the training device's rounding, TF32's too.
PRECISION_LIMITS = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 5e-2}
# Base and tuned model can be told apart when they differ by this many times the export's distance to the nearer one.
_ABOVE_NOISE = 3
# A loss of less than this share of the limit can be the format's own rounding, or chance among so few positions.
_SHARE_OF_LIMIT = 0.1
_SHORT_OF_MEMORY = "there was too little memory; the same command tries again"


@dataclass(frozen=True)
class Reference:
    """The logits that an export must reproduce, computed by the training backend on a few training rows."""

    tuned: Logits
    base: Logits
    # The run folder, with the formats that were exported before this one.
    run_folder: Path
    # In 16 bits, adding an adapter's small output to the base's rounds part of it away. These are without that loss.
    exact_tuned: Logits | None = None
    exact_base: Logits | None = None

    def compare(self, reload: Callable[[], Logits], limit: float) -> Check:
        return attempted(lambda: self._with_the_nearer(reload(), limit), limit)

    def _with_the_nearer(self, exported: Logits, limit: float) -> Check:
        """Compare the export's logits with the fp32 or the 16-bit reference logits, whichever are closer."""
        rounded = compared(exported, self.tuned, self.base, limit)
        if self.exact_tuned is None or self.exact_base is None:
            return rounded
        if (to_exact := divergence(self.exact_tuned, exported)) <= rounded["kl"]:
            return compared(exported, self.exact_tuned, self.exact_base, limit)
        if rounded["status"] == PASSED and to_exact > max(_ABOVE_NOISE * rounded["kl"], _SHARE_OF_LIMIT * limit):
            rounded["reason"] = (
                f"rounding weakens so slight a tuning (KL {to_exact:.2g} from the tuned model in fp32); "
                "the adapter or a finer format keeps it"
            )
        return rounded


class NotRun(Exception):
    """Raised when an export's check cannot run on this machine. The message says why."""


def attempted(check: Callable[[], Check], limit: float | None = None) -> Check:
    """Run an export check and return its result. An exception becomes the status "not run" or "failed"."""
    blank = {"status": PASSED, "kl": None, "limit": limit, "kl_to_base": None, "kl_learned": None, "reason": None}
    try:
        return blank | check()
    except NotRun as error:
        return blank | {"status": NOT_RUN, "reason": str(error)}
    except Exception as error:
        if _lacks_memory(error):
            return blank | {"status": NOT_RUN, "reason": _SHORT_OF_MEMORY}
        crash = f"the check crashed with {type(error).__name__}: {first_line(error)}"
        return blank | {"status": FAILED, "reason": str(error) if isinstance(error, FtpipeError) else crash}


def is_final(check: Check) -> bool:
    """Return whether a check's result may be cached. A check that failed or ran out of memory must be repeated."""
    return bool(check["status"] != FAILED and check["reason"] != _SHORT_OF_MEMORY)


def _lacks_memory(error: BaseException | None) -> bool:
    # ftpipe's own errors can quote another program, whose failure to allocate may come from a damaged file.
    while isinstance(error, FtpipeError):
        error = error.__cause__
    return isinstance(error, MemoryError) or any(words in str(error) for words in OUT_OF_MEMORY)


def compared(exported: Logits, tuned: Logits, base: Logits, limit: float) -> Check:
    if exported.shape != tuned.shape:
        raise FtpipeError(f"its logits have the shape {[*exported.shape]}, and the trained model's {[*tuned.shape]}")
    kl, to_base, learned = divergence(tuned, exported), divergence(base, exported), divergence(tuned, base)
    if not np.isfinite(learned):
        raise NotRun("the logits that training stored are not finite")
    if not np.isfinite(kl):
        raise FtpipeError("its logits are not finite")
    is_distinct = learned > _ABOVE_NOISE * min(kl, to_base)
    status, reason = PASSED, None
    if is_distinct and to_base <= kl and learned > _SHARE_OF_LIMIT * limit:
        status = FAILED
        reason = f"it lost the tuning: its KL divergence is {kl:.2g} from the tuned model, {to_base:.2g} from the base"
    elif kl > limit:
        status, reason = FAILED, f"its KL divergence from the tuned model is {kl:.2g}, above the limit of {limit:.2g}"
    elif not is_distinct or to_base <= kl:
        reason = f"training changed too little for this check to tell the tuned model from its base (KL {learned:.2g})"
    return {"status": status, "kl": kl, "kl_to_base": to_base, "kl_learned": learned, "reason": reason}


def divergence(truth: Logits, other: Logits) -> float:
    """Return KL(truth ‖ other), as the mean over the rows."""
    with np.errstate(invalid="ignore"):
        first, second = _log_softmax(truth), _log_softmax(other)
        return float(np.maximum((np.exp(first) * (first - second)).sum(-1).mean(), 0))


def _log_softmax(logits: Logits) -> Logits:
    # A token that a model rules out has the logit -inf.
    shifted = np.maximum(logits.astype(np.float64) - logits.max(-1, keepdims=True), -1e4)
    result: Logits = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return result


def describe(check: Check) -> str:
    """Return a check's result as one line of text."""
    text = f"check {check['status']}"
    if check["kl"] is not None:
        text += f", KL {check['kl']:.2g}" + (" from the tuned model" if check["reason"] else "")
    return f"{text}: {check['reason']}" if check["reason"] else text
