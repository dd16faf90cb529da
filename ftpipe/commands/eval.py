"""Base and tuned model side by side on held-out rows, for `ftpipe eval`."""

import json
import math
from collections.abc import Collection
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

from ftpipe.commands.reopen import Reopened
from ftpipe.inference.evaluation import answers_to, loss_on
from ftpipe.inference.log_probs import example_set
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.files import write_text
from ftpipe.reports.callbacks import Monitor
from ftpipe.runs.context import Context
from ftpipe.scorers.answers import Scorer
from ftpipe.stages.bound import bound
from ftpipe.stages.inherited import without_idle_settings
from ftpipe.stages.prepare import prepare
from ftpipe.stages.tokenize import retire_outdated_shards, rows_key, tokenize, tokenize_task
from ftpipe.training.batches import TokenRows
from ftpipe.training.checkpoints import read_state
from ftpipe.training.evaluation import sample_prompts

_LARGEST_EXPONENT = 700


def compare(
    run: Reopened, typed: Collection[str], *, on_other_data: bool, metric: Scorer | str, limit: int | None
) -> dict[str, Any]:
    """Evaluate the base and the tuned model, and store the result in the run. `metric` may be "auto" or "none"."""
    rows, key, name = _rows(run, typed, on_other_data)
    with closing(run.session(rows.longest)) as session:
        data = example_set(session, rows, key)
        references = list(map(session.decoder.answer, sample_prompts(data, len(rows))[1]))
        scoring = metric if isinstance(metric, Scorer) else None
        # A chosen answer is the better of two, not the only right one.
        if metric == "auto" and run.tokens.is_chat and data.objective.row_kind == "completion":
            scoring = Scorer.suiting(references)
        scored = sum(scoring.extract(each) is not None for each in references) if scoring else 0
        if scoring and not scored:
            raise InputError(f"No answer in the data can be scored by {scoring}. The first is: {references[0][:200]}")
        sides, answers = {}, {}
        for side, checkpoint in (("base", None), ("tuned", run.checkpoint)):
            figures = loss_on(session, checkpoint, data, key).result
            answers[side] = answers_to(session, checkpoint, data, key, len(rows) if scoring else 0, limit)
            right = sum(bool(scoring and scoring.is_right(each["answer"], each["reference"])) for each in answers[side])
            exponent = figures.get(data.objective.perplexity_metric)
            perplexity = None if exponent is None else math.exp(min(exponent, _LARGEST_EXPONENT))
            sides[side] = {**figures, "perplexity": perplexity, "score": right / scored if scored else None}
    step = read_state(run.checkpoint).step
    identity = digest_of([key, step, str(scoring), limit, asdict(run.context.config.objective)])[:8]
    result: dict[str, Any] = {
        "id": identity,
        "data": name,
        "step": step,
        "rows": len(rows),
        "scored_rows": scored,
        **sides,
    }
    result["metric"] = scoring and str(scoring)
    if scoring:
        result["answers"] = f"evaluations/{identity}.jsonl"
        write_text(run.folder.path / result["answers"], "".join(_lines(scoring, answers["base"], answers["tuned"])))
    with run.folder.changing() as record:
        record["evaluations"] = [*(each for each in record.get("evaluations", []) if each["id"] != identity), result]
    Monitor(run.context, run.folder).close()
    return result


def _rows(run: Reopened, typed: Collection[str], on_other_data: bool) -> tuple[TokenRows, str, str]:
    """Run the data stages, for no training row beyond the one that they insist on."""
    config = run.context.config
    data, train = config.data, replace(config.train, epochs=None, max_steps=1, batch_size=1, length_groups=None)
    kept: dict[str, Any] = {}
    if on_other_data:
        # Read as training data would be, but in order and with nothing set aside.
        if data.eval_rows == 0 or (data.streaming and data.eval_rows is None):
            raise InputError("Say how many rows to evaluate on, with data.eval_rows=100 or so.")
        if isinstance(data.eval_rows, float):
            raise InputError(f"data.eval_rows={data.eval_rows} is a share. Here it takes a number of rows.")
        amount: dict[str, Any] = {"max_steps": data.eval_rows, "epochs": None if data.eval_rows else 1.0}
        train = replace(train, shuffle=False, **amount)
        kept = {key: value for key, value in run.saved.row_format.items() if not any(t.startswith(key) for t in typed)}
        data = replace(
            data, eval_rows=0, eval_path=None, eval_split=None, **{key.removeprefix("data."): kept[key] for key in kept}
        )
        # As for held-out rows, only answers count.
        data = replace(data, train_on="answers") if data.train_on == "all" else data
    train = replace(train, eval_every=None, show_answers=0)
    context = Context(replace(config, data=data, train=train), run.context.reporter)
    context = without_idle_settings(context, dict.fromkeys(kept, f"in the run {run.saved.path}"))
    context = _with_its_tokenizer(context, run, on_other_data)
    retire_outdated_shards(context)
    sources = context.sources
    if not on_other_data and [source.fingerprint for source in sources] != run.folder.record["data_fingerprint"]:
        raise InputError(
            f"{sources[0].name} has changed since the run, so its held-out rows are no longer known. "
            "Name rows to evaluate on with data.path=."
        )
    prepared = prepare(context)
    tokenized = tokenize(context, prepared, bound(context, prepared))
    if on_other_data:
        key = digest_of([rows_key(context), len(tokenized.train)])
        return tokenized.train, key, ", ".join(source.name for source in sources)
    if tokenized.evaluation is None:
        raise InputError(f"{run.folder.path} held no rows out. Name some to evaluate on with data.path=.")
    return tokenized.evaluation, tokenized.evaluation_key, "the held-out rows"


def _with_its_tokenizer(context: Context, run: Reopened, on_other_data: bool) -> Context:
    """Use the run's own tokenizer and template, unless the base's are sure to be the same, and so are cached."""
    trained = run.saved.record["stages"].get("tokenize")
    if not on_other_data and trained and trained["key"] == tokenize_task(run.context).key:
        return context
    model = replace(context.config.model, chat_template=None)
    own = Context(replace(context.config, model=model), context.reporter)
    own.model = context.model.with_tokenizer(run.tokens.tokenizer_folder)
    return own


def _lines(metric: Scorer, base: list[dict[str, str]], tuned: list[dict[str, str]]) -> list[str]:
    lines = []
    for old, new in zip(base, tuned, strict=True):
        line: dict[str, Any] = {"prompt": old["prompt"], "reference": old["reference"]}
        for side, each in (("base", old), ("tuned", new)):
            line |= {side: each["answer"], f"{side}_is_right": metric.is_right(each["answer"], each["reference"])}
        lines.append(json.dumps(line, ensure_ascii=False) + "\n")
    return lines
