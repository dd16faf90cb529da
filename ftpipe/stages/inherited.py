"""Dropping inherited settings that only the data can show to be of no use, before any key is made."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from ftpipe.data.rows.detection import MissingColumn
from ftpipe.data.rows.field_checks import known_columns
from ftpipe.data.rows.records import RowFilter
from ftpipe.data.rows.row_types import PAIR
from ftpipe.pipeline.settings import settings_of, value_of
from ftpipe.runs.context import Context, DataRequest
from ftpipe.runs.settings import Config
from ftpipe.stages.prepare import leading_rows

_FOR_CONVERSATIONS = ("model.chat_template", "data.system", "data.template_args", "data.reasoning", "data.train_on")


def without_idle_settings(context: Context, inherited: dict[str, str]) -> Context:
    """Return a context without those of the `inherited` settings that its data has no use for."""
    request = request_without_idle_settings(context.data, inherited)
    if request is context.data:
        return context
    return replace(context, config=replace(context.config, data=request.data, model=request.model_settings))


def request_without_idle_settings(request: DataRequest, inherited: dict[str, str]) -> DataRequest:
    """Do the same for a data request. `inherited` says of each key where it was set."""
    wants_pairs = request.objective.build().row_kind == PAIR
    if "data.columns" in inherited and request.data.columns:
        try:
            fits = all(
                shape.is_pair == wants_pairs for each in request.sources for shape in leading_rows(request, each)[0]
            )
        except MissingColumn:
            fits = False
        if not fits:
            request = _without(request, "data.columns", inherited, "the data has other columns")
    if "data.filter" in inherited and request.data.filter:
        shapes = [shape for source in request.sources for shape in leading_rows(request, source)[0]]
        if not RowFilter(request.data.filter).conditions.keys() & known_columns(shapes):
            request = _without(request, "data.filter", inherited, "the data has no such column")
    declared, given = settings_of(Config), SimpleNamespace(data=request.data, model=request.model_settings)
    keys = [key for key in _FOR_CONVERSATIONS if key in inherited and value_of(given, key) != declared[key].default]
    sources = request.sources + request.eval_sources if keys else []
    if all(shape.is_text for source in sources for shape in leading_rows(request, source)[0]):
        for key in keys:
            request = _without(request, key, inherited, "raw text has no turns")
    return request


def _without(request: DataRequest, key: str, origins: dict[str, str], why: str) -> DataRequest:
    request.reporter.info(f"Dropped {key} (set {origins[key]}): {why}.")
    section, _, name = key.partition(".")
    default: dict[str, Any] = {name: settings_of(Config)[key].default}
    if section == "model":
        return replace(request, model_settings=replace(request.model_settings, **default))
    return replace(request, data=replace(request.data, **default))
