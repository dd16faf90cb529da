"""data.filter: keeping the rows whose columns have some value, or lie above or below one."""

import operator
import re
from collections.abc import Callable
from typing import Any

from ftpipe.data.rows.records import Record, as_text, normalise_name

_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
    "==": operator.eq,
    "=": operator.eq,
    "": operator.eq,
}
_CONDITION = re.compile(f"({'|'.join(_COMPARISONS)})(.*)", re.DOTALL)
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def comparable(value: Any) -> float | str:
    """Return a value in one form, however a file spells it: a CSV's TRUE, JSON's true and 1 are equal."""
    text = as_text(value).strip().lower()
    try:
        return float(_TRUTHS.get(text, text))
    except ValueError:
        return "" if text == "null" else text


class RowFilter:
    def __init__(self, conditions: dict[str, Any] | None) -> None:
        """Raise ValueError for a condition that orders by something other than a number."""
        self.conditions = {}
        for name, condition in (conditions or {}).items():
            match: Any = _CONDITION.fullmatch(as_text(condition).strip())
            sign, wanted = match[1], comparable(match[2])
            if isinstance(condition, dict | list) or (sign not in ("", "=", "==", "!=") and isinstance(wanted, str)):
                raise ValueError(f"data.filter.{name}={as_text(condition)}")
            self.conditions[normalise_name(name)] = sign, wanted

    def keeps(self, record: Record) -> bool:
        """Return whether a row meets each condition on a column that it has."""
        for name in self.conditions.keys() & record.keys():
            (sign, wanted), value = self.conditions[name], comparable(record[name])
            if not (_COMPARISONS[sign](value, wanted) if type(value) is type(wanted) else sign == "!="):
                return False
        return True
