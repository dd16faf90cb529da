"""Dropping inherited settings that only the data can show to be of no use, before any key is made."""

from dataclasses import replace
from functools import partial
from typing import Any

from ftpipe.data.rows.detection import MissingColumn
from ftpipe.data.rows.field_checks import known_columns
from ftpipe.data.rows.records import RowFilter
from ftpipe.data.rows.row_types import PAIR
from ftpipe.data.rows.shapes import Shape
from ftpipe.data.settings import FILTERED_COLUMNS, MAPPED_COLUMNS
from ftpipe.data.sources.source import Source
from ftpipe.models.settings import CONVERSATIONS
from ftpipe.pipeline.applicability import changed_settings, enforce
from ftpipe.pipeline.settings import settings_of
from ftpipe.runs.context import Context, DataRequest
from ftpipe.runs.settings import Config
from ftpipe.stages.prepare import leading_rows


def without_idle_settings(context: Context, inherited: dict[str, str]) -> Context:
    """Reset the `inherited` settings that the data has no use for to their defaults, before any key is made."""
    request = request_without_idle_settings(context.data, inherited)
    if request is context.data:
        return context
    return replace(context, config=replace(context.config, data=request.data, model=request.model_settings))


def request_without_idle_settings(request: DataRequest, inherited: dict[str, str]) -> DataRequest:
    """Reset a request's inherited settings that its data has no use for. `inherited` maps each to where it was set."""
    finders = {MAPPED_COLUMNS: _columns_fit, FILTERED_COLUMNS: _filtered, CONVERSATIONS: _has_chat}
    # The order matters: each fact is found after the earlier ones have reset their settings.
    for condition, find in finders.items():
        settings = [
            replace(given, origin=inherited[given.key], yields_to=lambda subject: True)
            for given in changed_settings(request.model_settings, "model") + changed_settings(request.data, "data")
            if given.key in inherited
        ]
        for key, note in enforce(settings, {condition: partial(find, request)}).items():
            request.reporter.info(note)
            request = _with_default(request, key)
    return request


def _shapes(request: DataRequest, sources: list[Source]) -> list[Shape]:
    return [shape for source in sources for shape in leading_rows(request, source)[0]]


def _columns_fit(request: DataRequest) -> bool:
    wants_pairs = request.objective.build().row_kind == PAIR
    try:
        return all(shape.is_pair == wants_pairs for shape in _shapes(request, request.sources))
    except MissingColumn:
        return False


def _filtered(request: DataRequest) -> list[str]:
    """Return all of data.filter's entries if the data has a column for any. `prepare` refuses one that half fits."""
    entries = request.data.filter or {}
    fits = RowFilter(entries).conditions.keys() & known_columns(_shapes(request, request.sources))
    return list(entries) if fits else []


def _has_chat(request: DataRequest) -> bool:
    return not all(shape.is_text for shape in _shapes(request, request.sources + request.eval_sources))


def _with_default(request: DataRequest, key: str) -> DataRequest:
    section, _, name = key.partition(".")
    default: dict[str, Any] = {name: settings_of(Config)[key].default}
    if section == "model":
        return replace(request, model_settings=replace(request.model_settings, **default))
    return replace(request, data=replace(request.data, **default))
