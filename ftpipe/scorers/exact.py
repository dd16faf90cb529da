"""The answer is the data's, but for surrounding space."""

from ftpipe.data.chat.replies import Reply
from ftpipe.scorers.base import Comparing


class Exact(Comparing):
    compares_labels = True

    def __str__(self) -> str:
        return "exact match"

    def extract(self, reply: Reply) -> str:
        return reply.content.strip()
