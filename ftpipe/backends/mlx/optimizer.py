"""AdamW for MLX. It matches torch's arithmetic, and reads and writes the same checkpoint files."""

from pathlib import Path
from tempfile import TemporaryDirectory

import mlx.core as mx

from ftpipe.backends.mlx.device import Arrays, load_arrays, number, save_arrays
from ftpipe.backends.mlx.layers import Parameters
from ftpipe.backends.model_job import Job
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.pipeline.seeded_shuffle import seed_from
from ftpipe.training.checkpoints import OPTIMIZER, WEIGHTS, SavedTensors, check_tensors

_ELEMENTS_AT_ONCE = 1 << 24


class Optimizer:
    def __init__(self, parameters: Parameters, job: Job) -> None:
        self._parameters, self._job, self._steps = parameters, job, 0
        self._moments = {
            f"{name}.{kind}": mx.zeros_like(weight)
            for name, weight in parameters.read().items()
            for kind in ("exp_avg", "exp_avg_sq")
            if job.trains
        }
        # Allocated now, so that the token budget is measured against the memory that is left.
        mx.eval(self._moments)

    def step(self, gradients: Arrays, loss_scale: float, norm: float, lr: float) -> None:
        """Unscale and clip the gradients, and take an AdamW step."""
        # `norm` is already unscaled. Entries are popped from `gradients` as they are used, to save memory.
        limit = self._job.train.max_grad_norm
        factor = (limit / (norm + 1e-6) if limit and norm > limit else 1.0) / loss_scale
        self._steps += 1
        weights, waiting, elements = self._parameters.read(), [], 0
        for name in list(weights):
            elements += weights[name].size
            waiting.append(self._update(name, weights.pop(name), gradients.pop(name).astype(mx.float32) * factor, lr))
            if elements >= _ELEMENTS_AT_ONCE or not weights:
                mx.eval(waiting)
                waiting, elements = [], 0

    def save(self, folder: Path) -> None:
        weights = self._parameters.read()
        save_arrays(folder / WEIGHTS, weights)
        steps = {f"{name}.step": mx.array(float(self._steps)) for name in weights}
        save_arrays(folder / OPTIMIZER, self._moments | steps)

    def restore(self, folder: Path) -> None:
        check_tensors(folder, {name: each.shape for name, each in self._parameters.read().items()})
        weights = _load_like(folder / WEIGHTS, self._parameters.read())
        self._parameters.write(weights)
        step = f"{next(iter(weights))}.step"
        state = _load_like(folder / OPTIMIZER, self._moments | {step: mx.array(0.0)})
        self._steps, self._moments = int(number(state.pop(step))), state
        mx.eval(weights, self._moments)

    def _update(self, name: str, weight: mx.array, gradient: mx.array, lr: float) -> list[mx.array]:
        keys = f"{name}.exp_avg", f"{name}.exp_avg_sq"
        betas = self._job.train.betas
        mean, square = (self._moments[key].astype(mx.float32) for key in keys)
        mean = mean + (gradient - mean) * (1 - betas[0])
        square = square * betas[1] + gradient.square() * (1 - betas[1])
        spread = square.sqrt() / (1 - betas[1] ** self._steps) ** 0.5 + self._job.train.adam_epsilon
        decay = self._job.train.weight_decay if weight.ndim > 1 else 0.0
        exact = weight.astype(mx.float32) * (1 - lr * decay) - mean / spread * (lr / (1 - betas[0] ** self._steps))
        new = [exact, mean, square]
        if weight.dtype == mx.bfloat16:
            seeds = mx.random.split(mx.random.key(seed_from("rounding", self._job.seed, self._steps, name)), len(new))
            new = list(map(_rounded_at_random, new, seeds))
        self._parameters.write({name: new[0]})
        self._moments.update(zip(keys, new[1:], strict=True))
        return new


def gradient_norm(gradients: Arrays, loss_scale: float) -> float:
    squares = [(each.astype(mx.float32) / loss_scale).square().sum() for each in gradients.values()]
    return number(mx.stack(squares).sum().sqrt())


def _load_parts(path: Path) -> Arrays:
    with TemporaryDirectory() as scratch:
        joined = Path(scratch, path.name)
        with joined.open("wb") as file:
            file.writelines(SavedTensors(path).as_one_file())
        arrays = load_arrays(joined)
        mx.eval(arrays)
    return arrays


def _load_like(path: Path, present: Arrays) -> Arrays:
    saved = load_arrays(path) if path.exists() else _load_parts(path)
    for name, each in present.items():
        if name not in saved or saved[name].shape != each.shape:
            raise FtpipeError(
                f"The checkpoint file {path} is not this model's: it has no {name} of shape {each.shape}."
            )
    return {name: saved[name].astype(each.dtype) for name, each in present.items()}


def _rounded_at_random(exact: mx.array, key: mx.array) -> mx.array:
    """Round fp32 to bf16 stochastically, by adding noise to the lower 16 bits and truncating them."""
    noise = mx.random.randint(0, 1 << 16, exact.shape, mx.uint32, key=key)
    return ((exact.view(mx.uint32) + noise) >> 16).astype(mx.uint16).view(mx.bfloat16)
