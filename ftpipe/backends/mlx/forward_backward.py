"""Computes the loss, gradients and log-probabilities of a step's micro-batches on MLX."""

from functools import partial

import mlx.core as mx
import numpy as np

from ftpipe.backends.mlx.device import Arrays, number, trim_cache
from ftpipe.backends.mlx.loading import HEAD, Model
from ftpipe.pipeline.seeded_shuffle import seed_from
from ftpipe.training.backend import EvalResult
from ftpipe.training.objective import SequenceLogProbs
from ftpipe.training.objective_needs import Predictions
from ftpipe.training.prefix_tree import labels_of, padded_ids
from ftpipe.training.step_plan import CHUNKED_LOSS, ExecutionOptions, MicroBatch, OnProgress, StepPlan

_LOGITS_AT_ONCE = 1 << 24
_FEWEST_POSITIONS = 128


class PaddedBatch:
    """A micro-batch's right-padded token ids and labels. With causal attention, right padding needs no mask."""

    def __init__(self, current: MicroBatch) -> None:
        width = max(len(segment.tokens) for segment in current.segments)
        self.ids = mx.array(padded_ids(current.segments, width).astype(np.int32))
        # For each label: the index in the flattened ids that predicts it, its token or tokens, and its weight.
        places, targets, counts = labels_of(current.segments, np.arange(len(self.ids)) * width)
        targets = current.loss.targets(targets) if current.loss else targets
        self.places, self.targets, self.counts = (mx.array(each.astype(np.int32)) for each in (places, targets, counts))
        self.temperature = current.loss.temperature if current.loss else 1.0


def label_log_probabilities(model: Model, rows: PaddedBatch, execution: ExecutionOptions) -> mx.array:
    """Return each label's log-probability, in fp32."""
    of_targets = partial(_log_probabilities, temperature=rows.temperature)
    if CHUNKED_LOSS not in execution.fast_paths:
        return of_targets(model.whole(rows.ids).flatten(0, 1)[rows.places], rows.targets)
    hidden = model.trunk(rows.ids, None).flatten(0, 1)[rows.places]
    size = _chunk_size(model)
    if len(hidden) <= size:
        return of_targets(logits_of(model, hidden), rows.targets)
    # Checkpointed, so that a chunk's logits are not kept for the backward pass.
    weights = {**model.parameters.read(f"{model.embedding_name}."), **model.parameters.read(f"{HEAD}.")}

    def chunk(hidden: mx.array, targets: mx.array) -> mx.array:
        run = model.parameters.as_argument(lambda hidden: of_targets(logits_of(model, hidden), targets))
        return mx.checkpoint(run)(weights, hidden)

    cuts = list(range(size, len(hidden), size))
    return mx.concatenate(list(map(chunk, mx.split(hidden, cuts), mx.split(rows.targets, cuts))))


def logits_of(model: Model, hidden: mx.array) -> mx.array:
    """Apply the output layer to final hidden states, with the model's logit scaling and soft cap."""
    logits, options = model.vocabulary.head(hidden), model.whole.args
    if (scale := getattr(options, "logit_scale", 1) / getattr(options, "logits_scaling", 1)) != 1:
        logits = logits * scale
    cap = getattr(options, "final_logit_softcapping", None)
    return mx.tanh(logits / cap) * cap if cap else logits


def evaluate(model: Model, plan: StepPlan, on_progress: OnProgress) -> EvalResult:
    total, log_probs, count = 0.0, SequenceLogProbs(), plan.token_counter(on_progress)
    for current in plan.micro_batches:
        loss, sums = _loss(model, current, plan.execution, 1.0)
        total += number(loss)
        log_probs |= _by_example(current, sums)
        trim_cache()
        count(current.tokens)
    return EvalResult(total, log_probs)


def predictions(model: Model, plan: StepPlan, top_k: int, on_progress: OnProgress) -> dict[int, Predictions]:
    found, count, size = dict[int, Predictions](), plan.token_counter(on_progress), _chunk_size(model)
    is_chunked = CHUNKED_LOSS in plan.execution.fast_paths
    for current in plan.micro_batches:
        rows, parts = PaddedBatch(current), []
        outputs = (model.trunk(rows.ids, None) if is_chunked else model.whole(rows.ids)).flatten(0, 1)[rows.places]
        for first in range(0, len(outputs), size):
            chunk, labels = outputs[first : first + size], rows.targets[first : first + size]
            logits = logits_of(model, chunk) if is_chunked else chunk
            most = min(top_k, logits.shape[1])
            top = mx.argpartition(-logits, most - 1, -1)[:, :most] if most else labels[:, None][:, :0]
            ids = mx.concatenate([labels[:, None], top.astype(mx.int32)], 1)
            log_probs = np.array(_log_probabilities(logits, ids, rows.temperature))
            parts.append((log_probs[:, 0], np.array(ids)[:, 1:], log_probs[:, 1:]))
        if current.loss:
            found |= current.loss.split(Predictions(*map(np.concatenate, zip(*parts, strict=True))))
        trim_cache()
        count(current.tokens)
    return found


def loss_and_gradients(
    model: Model, plan: StepPlan, seed: int | None, on_progress: OnProgress | None, loss_scale: float
) -> tuple[float, Arrays, SequenceLogProbs]:
    """Run a step's forward and backward passes, and return its loss, scaled gradients and sequence log-probs."""
    differentiate = mx.value_and_grad(model.parameters.as_argument(_loss))
    total, gradients, log_probs, count = 0.0, Arrays(), SequenceLogProbs(), plan.token_counter(on_progress)
    try:
        model.mode.checkpointed_blocks = plan.execution.checkpointed_blocks(len(model.trunk.layers))
        for at, current in enumerate(plan.micro_batches):
            # A seed of None switches dropout off.
            model.mode.dropout_seed = None if seed is None else seed_from(seed, at)
            scale = loss_scale / plan.normalizer
            (loss, sums), own = differentiate(model.parameters.read(), model, current, plan.execution, scale)
            gradients = {name: gradients[name] + own[name] for name in own} if gradients else own
            # With no other reference to them, MLX adds in place.
            del own
            mx.eval(loss, sums, gradients)
            total += number(loss)
            log_probs |= _by_example(current, sums)
            trim_cache()
            count(current.tokens)
    finally:
        model.mode.checkpointed_blocks, model.mode.dropout_seed = 0, None
    return total / loss_scale, gradients, log_probs


def _loss(model: Model, current: MicroBatch, execution: ExecutionOptions, scale: float) -> tuple[mx.array, mx.array]:
    """Return a micro-batch's scaled loss and its sequence log-probabilities (empty for plain cross-entropy)."""
    rows = PaddedBatch(current)
    log_probs = label_log_probabilities(model, rows, execution)
    if current.loss is None:
        return -(log_probs * (rows.counts * scale)).sum(), mx.zeros(0)
    total, sums = current.loss.compute(mx, mx.array, log_probs, mx.stop_gradient(log_probs))
    return total * scale, sums


def _by_example(current: MicroBatch, sums: mx.array) -> SequenceLogProbs:
    return current.loss.by_example(np.array(sums).tolist()) if current.loss else {}


def _log_probabilities(logits: mx.array, targets: mx.array, temperature: float) -> mx.array:
    logits = logits.astype(mx.float32) / temperature
    taken = mx.take_along_axis(logits, targets.reshape(len(targets), -1), -1)
    return (taken - mx.logsumexp(logits, -1, keepdims=True)).reshape(targets.shape)


def _chunk_size(model: Model) -> int:
    return max(_LOGITS_AT_ONCE // len(model.vocabulary.head.weight), _FEWEST_POSITIONS)
