"""The built-in scorers by name. `auto` takes the first that suits the data's answers."""

from collections.abc import Sequence

from ftpipe.data.chat.replies import Reply
from ftpipe.scorers.base import Scorer
from ftpipe.scorers.choice import Choice
from ftpipe.scorers.exact import Exact
from ftpipe.scorers.json_value import JsonValue
from ftpipe.scorers.number import Number
from ftpipe.scorers.regex import Regex
from ftpipe.scorers.rouge import Rouge
from ftpipe.scorers.tool_call import ToolCall

SCORERS: dict[str, type[Scorer]] = {
    "exact": Exact,
    "number": Number,
    "regex": Regex,
    "tool_call": ToolCall,
    "json": JsonValue,
    "choice": Choice,
    "rouge": Rouge,
}


def scorer_suiting(references: Sequence[Reply]) -> Scorer | None:
    return next((each() for each in SCORERS.values() if each.suits(references)), None)
