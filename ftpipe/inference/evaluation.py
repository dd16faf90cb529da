"""Held-out loss and greedy answers of the base or of a checkpoint. Each is an entry of its own in the cache."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ftpipe.data.images import thumbnails
from ftpipe.inference.generating import greedy_answers
from ftpipe.inference.log_probs import cached_log_probs
from ftpipe.inference.policy import SessionPolicy
from ftpipe.inference.session import Session, objective_inputs, train_spec
from ftpipe.pipeline.store import Entry, Work
from ftpipe.training.evaluation import held_out_metrics, metrics_from, sample_prompts
from ftpipe.training.loop import HELD_OUT_STEP
from ftpipe.training.needs import Sampler
from ftpipe.training.objective import ExampleSet, LossForm, need_of
from ftpipe.training.sampling import Sampling


def loss_on(session: Session, checkpoint: Path | None, data: ExampleSet, rows_key: str) -> Entry:
    """Return the held-out metrics of a checkpoint, or of the base model, which serve every run on that base."""
    context, objective = session.context, data.objective

    def build(_: Work) -> dict[str, Any]:
        session.backend_at(checkpoint)
        policy = SessionPolicy(session, HELD_OUT_STEP, answer=partial(greedy_answers, session, checkpoint))
        with context.reporter.progress("evaluating row", len(data)) as bar:
            return held_out_metrics(session.oom_retry, data, policy, bar.update)

    if objective.loss_form == LossForm.ROW_SUMS:
        # The log-probabilities are what is cached, since they hold whatever the objective's settings are.
        entry, log_probs = cached_log_probs(session, checkpoint, data.rows, rows_key)
        entry = replace(entry, result=metrics_from(data, log_probs))
    else:
        settings = {key: value for key, value in train_spec(context).items() if "objective." in key}
        settings |= {"seed": context.config.seed} if need_of(objective, Sampler) and not context.rewards else {}
        inputs = {"rows": rows_key, **objective_inputs(context)}
        task = session.task("evaluate", checkpoint, settings, inputs)
        entry = context.store.get_or_build(task, build)
    if entry.status != "cached":
        context.reporter.info(f"  held-out {objective.metrics.headline(entry.result)} {session.when(checkpoint)}")
    return entry


def answers_to(
    session: Session, checkpoint: Path | None, data: ExampleSet, rows_key: str, how_many: int
) -> list[dict[str, Any]]:
    """Return, for each of the first rows, its last question, the answer that the data gives, and the model's."""

    def build(_: Work) -> dict[str, Any]:
        (prompts, references, limit), own = sample_prompts(data, how_many), session.tokens
        answers = [each.tokens for each in greedy_answers(session, checkpoint, prompts, Sampling(limit))]
        texts = zip(prompts, references, answers, strict=True)
        return {
            "answers": [
                {
                    "prompt": own.decode_question(p),
                    "reference": own.decode_answer(r) if r else "",
                    "answer": own.decode_answer(a),
                }
                | thumbnails(p.spans)
                for p, r, a in texts
            ]
        }

    if not how_many:
        return []
    sampler = need_of(data.objective, Sampler)
    limit = sampler and sampler.sampling.longest
    task = session.task("answer", checkpoint, {"answers": min(how_many, len(data)), "limit": limit}, {"rows": rows_key})
    return list(session.context.store.get_or_build(task, build).result["answers"])
