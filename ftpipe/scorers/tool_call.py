"""The model calls the same tools with the same arguments, in any order, or calls none where the data calls none."""

import json
from collections.abc import Sequence

from ftpipe.data.chat.replies import Reply
from ftpipe.scorers.base import Answered, Comparing, shares
from ftpipe.scorers.json_value import canonical


class ToolCall(Comparing):
    prefers_calls = True

    def __str__(self) -> str:
        return "same tool calls"

    @staticmethod
    def suits(references: Sequence[Reply]) -> bool:
        return 2 * sum(bool(each.calls) for each in references) >= len(references)

    def extract(self, reply: Reply) -> list[tuple[str, str]]:
        return sorted((call["name"], str(canonical(json.dumps(call["arguments"])))) for call in reply.calls)

    def parts(self, answers: Sequence[Answered]) -> dict[str, float]:
        pairs = self._extracted(answers)
        calls = [(wanted, given) for wanted, given in pairs if wanted]
        return shares(
            {
                "right names": [[n for n, _ in wanted] == [n for n, _ in given] for wanted, given in calls],
                "right names and arguments": [wanted == given for wanted, given in calls],
                "no call where none is due": [not given for wanted, given in pairs if not wanted],
            }
        )
