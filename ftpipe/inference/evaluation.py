"""Held-out loss and greedy answers of the base or of a checkpoint. Each is an entry of its own in the cache."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ftpipe.inference.log_probs import cached_log_probs
from ftpipe.inference.session import Session
from ftpipe.objectives.dpo import PairRows, described, figures_of
from ftpipe.pipeline.store import Entry, Work
from ftpipe.training.batches import TokenRows
from ftpipe.training.evaluation import held_out_figures, sample_answers, sample_prompts


def loss_on(session: Session, checkpoint: Path | None, rows: TokenRows, rows_key: str) -> Entry:
    """Of the base model where there is no checkpoint. That result serves every run on the same base."""
    reporter = session.context.reporter

    def build(_: Work) -> dict[str, Any]:
        session.backend_at(checkpoint)
        with reporter.progress("evaluating row", len(rows)) as bar:
            return held_out_figures(session.oom_retry, rows, bar.update)

    if isinstance(rows, PairRows):
        # The scores are what is cached, since they hold whatever the loss makes of them.
        entry, scores = cached_log_probs(session, checkpoint, rows, rows_key)
        entry = replace(entry, result=figures_of(list(map(rows.row, range(len(rows)))), scores))
    else:
        entry = session.context.store.get_or_build(session.task("evaluate", checkpoint, {}, {"rows": rows_key}), build)
    if entry.status != "cached":
        when = "after" if checkpoint else "before"
        reporter.info(f"  held-out loss {entry.result['loss']:.4f}{described(entry.result)} {when} training")
    return entry


def answers_to(
    session: Session, checkpoint: Path | None, rows: TokenRows, rows_key: str, how_many: int, limit: int | None = None
) -> list[dict[str, str]]:
    """For each of the first rows: its last question, the answer that the data gives, and the model's."""

    def build(_: Work) -> dict[str, Any]:
        backend, decoder = session.backend_at(checkpoint), session.decoder
        prompts, references, fair_limit = sample_prompts(rows, how_many)
        with session.context.reporter.progress("writing answer", len(prompts)) as bar:
            answers = sample_answers(backend, prompts, limit or fair_limit, bar.update)
        texts = zip(map(decoder.question_in, prompts), references, answers, strict=True)
        return {
            "answers": [{"prompt": p, "reference": decoder.answer(r), "answer": decoder.answer(a)} for p, r, a in texts]
        }

    if not how_many:
        return []
    task = session.task("answer", checkpoint, {"answers": min(how_many, len(rows)), "limit": limit}, {"rows": rows_key})
    return list(session.context.store.get_or_build(task, build).result["answers"])
