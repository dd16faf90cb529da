"""Trying a freshly loaded model on a few tokens, so that one that cannot be trained is refused before training."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from ftpipe.backends.job import Job
from ftpipe.backends.self_check import PROBE_BUDGET, PROBE_LOSS_SCALE, probe_plan, probe_rows, with_image
from ftpipe.backends.torch.devices.base import is_out_of_memory
from ftpipe.backends.torch.engines.base import Engine
from ftpipe.backends.torch.micro_batches import LossModel
from ftpipe.data.images.media import as_prompt
from ftpipe.pipeline.errors import FtpipeError, InputError, first_line
from ftpipe.training.backend import OutOfMemory
from ftpipe.training.batching.plan import ExecutionOptions
from ftpipe.training.device_probe import Floats

_SHARED, _LENGTH = 8, 24
# How far earlier logits may move, as a share of how far the later ones do. Only rounding can move them: another
# ending sends other numbers of tokens to each expert, and in 16 bits the rounding can then change a router's choice.
_IN_FP32, _IN_16_BITS, _WITH_ROUTERS = 1e-4, 0.02, 0.3


@contextmanager
def refusing_crashes(job: Job, tried_on: str = "plain text") -> Iterator[None]:
    try:
        yield
    except (FtpipeError, OutOfMemory):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        advice = "Name a text-generation model, or upgrade transformers."
        if job.method.build().quantizes_base:
            advice = "Its code may not take 4-bit weights: try method=lora."
        raise InputError(
            f"model.name={job.model_name} cannot be trained: a trial on {tried_on} fails in "
            f"{Path(frame.filename).name}, with {type(error).__name__}: {first_line(error).rstrip('.')}. {advice}"
        ) from error


def check_causal(logits: Callable[[Sequence[int], Sequence[int]], Floats], job: Job, has_experts: bool) -> None:
    """Refuse a model that sees the tokens that it is to predict. Its loss would fall, and it would learn nothing."""
    ids = np.resize(job.sample_tokens, _LENGTH).tolist()
    other = [*ids[:_SHARED], *(token - 1 if token else 1 for token in ids[_SHARED:])]
    usual, changed = logits(ids, range(_LENGTH)), logits(other, range(_LENGTH))
    is_exact = job.device.precision == "fp32" and job.device.uses_main_memory
    share = _IN_FP32 if is_exact else _WITH_ROUTERS if has_experts else _IN_16_BITS
    moved = _distances(usual, changed)
    limit = share * np.median(moved[_SHARED:])
    if not (moved[:_SHARED].max() if is_exact else np.median(moved[:_SHARED])) > limit:
        return
    if _distances(usual, logits(ids, range(_LENGTH))).max() > limit:
        raise InputError(
            f"model.name={job.model_name} gives other logits each time for the same tokens, so no export could be "
            "checked against it. Fix the seed in its config.json, if it has one, or name another model."
        )
    raise InputError(
        f"model.name={job.model_name} is not causal: later tokens change earlier logits, so it would see its own "
        "labels. Name a decoder. An encoder that was trained as one says so in its config.json, as with is_decoder."
    )


def check_images(model: LossModel, plainly: Callable[[Callable[[], Tensor]], Tensor], job: Job) -> None:
    """Refuse a model that treats the features which it is handed otherwise than the pixels that they come from."""
    tokens = np.resize(job.sample_tokens, _SHARED)
    row = with_image(tokens, model.images.pixels.probes[0], tokens)
    prompt = as_prompt(row.ids.tolist(), row.media)
    ours, plain = (
        plainly(each)[0, -_SHARED:].float().cpu().numpy()
        for each in (
            lambda: model.model(**model.images.alone(prompt), use_cache=False).logits,
            lambda: model.model(**model.images.plain(prompt), use_cache=False).logits,
        )
    )
    spread = _distances(plain, np.roll(plain, 1, 0)).mean()
    if (
        not _distances(ours, plain).mean()
        <= (_IN_FP32 * 10 if job.device.precision == "fp32" else _IN_16_BITS) * spread
    ):
        raise InputError(
            f"model.name={job.model_name} cannot be given images: it gives other logits for an image's features "
            "than for its pixels. Upgrade transformers, or name another model."
        )


def layers_without_gradient(model: LossModel, engine: Engine, execution: ExecutionOptions, job: Job) -> list[str]:
    """Take a plain forward and backward, and return the adapted layers that text does not train."""
    plain = replace(execution, max_tokens=8 * PROBE_BUDGET, fast_paths=())
    try:
        model.configure(plain, training=True)
        try:
            images = model.images.pixels.probes if job.method.vision != "frozen" else ()
            engine.run(
                probe_plan(probe_rows(job.sample_tokens, 0, images), plain, job.objective), None, PROBE_LOSS_SCALE
            )
        except RuntimeError as error:
            # torch refuses a backward that would reach nothing.
            if "does not require grad" not in str(error) or not job.method.has_adapter:
                raise
        is_reached = {name: bool(engine.gradient(name).any()) for name in engine.parameters if ".lora_B." in name}
    finally:
        engine.zero_grad()
    idle = [name.partition(".lora_B.")[0] for name, reached in is_reached.items() if not reached]
    # So few tokens need not reach every expert.
    idle = [name for name in idle if "expert" not in name]
    if idle and len(idle) == len(is_reached):
        raise InputError(
            f"No adapted layer of model.name={job.model_name} gets a gradient from text, such as {idle[0]}. "
            "Name other layers in method.targets, or use method=full."
        )
    return idle


def _distances(first: Floats, second: Floats) -> Floats:
    """Return how far each position's logits differ. Tokens that a model rules out have the logit -inf."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.linalg.norm(np.nan_to_num(first - second, posinf=0, neginf=0), axis=-1))
