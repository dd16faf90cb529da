"""Dropping inherited settings that only the data can show to be of no use, before any key is made."""

from dataclasses import replace
from typing import Any

from ftpipe.data.rows.accounting import known_columns
from ftpipe.data.rows.detection import MissingColumn
from ftpipe.data.rows.filters import RowFilter
from ftpipe.data.rows.records import PAIR
from ftpipe.pipeline.settings import settings_of, value_of
from ftpipe.runs.context import Context
from ftpipe.runs.settings import Config
from ftpipe.stages.prepare import leading_rows

_FOR_CONVERSATIONS = ("model.chat_template", "data.system", "data.template_args", "data.reasoning", "data.train_on")


def without_idle_settings(context: Context, inherited: dict[str, str]) -> Context:
    """Return a context without those of the `inherited` settings that its data has no use for."""
    config, wants_pairs = context.config, context.config.objective.build().row_kind == PAIR
    if "data.columns" in inherited and config.data.columns:
        try:
            fits = all(
                shape.is_pair == wants_pairs for each in context.sources for shape in leading_rows(context, each)[0]
            )
        except MissingColumn:
            fits = False
        if not fits:
            context = _without(context, "data.columns", inherited, "the data has other columns")
    if "data.filter" in inherited and config.data.filter:
        shapes = [shape for source in context.sources for shape in leading_rows(context, source)[0]]
        if not RowFilter(config.data.filter).conditions.keys() & known_columns(shapes):
            context = _without(context, "data.filter", inherited, "the data has no such column")
    declared = settings_of(Config)
    keys = [key for key in _FOR_CONVERSATIONS if key in inherited and value_of(config, key) != declared[key].default]
    sources = context.sources + context.eval_sources if keys else []
    if all(shape.is_text for source in sources for shape in leading_rows(context, source)[0]):
        for key in keys:
            context = _without(context, key, inherited, "raw text has no turns")
    return context


def _without(context: Context, key: str, origins: dict[str, str], why: str) -> Context:
    context.reporter.info(f"Dropped {key} (set {origins[key]}): {why}.")
    section, _, name = key.partition(".")
    changes: dict[str, Any] = {name: settings_of(Config)[key].default}
    changes = {section: replace(getattr(context.config, section), **changes)}
    return Context(replace(context.config, **changes), context.reporter, dry_run=context.is_dry_run)
