"""Rows as the tokenize stage receives them, read through the real config, prepare and bound."""

from ftpipe import InputError
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.data.rows.records import RowError, parse_record
from ftpipe.data.rows.row_types import Document
from ftpipe.runs.context import Context
from ftpipe.stages.bound import bound
from ftpipe.stages.prepare import prepare
from tests.support import Recorder

IN_FILE_ORDER = ("train.shuffle=false", "data.eval_rows=0")


def bounded(*overrides, reporter=None):
    context = Context(compose(HydraApp(), overrides).config, reporter or Recorder())
    return bound(context.data, prepare(context.data))


def contents(feed, limit=2000):
    """Each row's conversation or document, or for a broken row its place and problem."""
    found = []
    for position, row in enumerate(feed.read(0, limit)):
        try:
            found.append(row.shape.read(parse_record(row.payload)))
        except RowError as error:
            found.append(f"{feed.place(position)}: {error}")
    return found


def dicts(row):
    return [message.as_dict() for message in row.messages]


def texts(feed, limit=2000):
    def plain(content):
        if isinstance(content, str | Document):
            return getattr(content, "text", content)
        return tuple(message.text for message in content.messages)

    return [plain(content) for content in contents(feed, limit)]


def read(path, *overrides, reporter=None):
    return texts(bounded(f"data.path={path}", *IN_FILE_ORDER, *overrides, reporter=reporter).train)


def refusal(path, *overrides):
    try:
        rows = read(path, *overrides)
    except InputError as error:
        return str(error)
    raise AssertionError(f"{path} was read as {rows}")


def pairs(rows):
    return [(row["question"], row["answer"]) for row in rows]


def sources(*overrides):
    return Context(compose(HydraApp(), overrides).config, Recorder()).data.sources
