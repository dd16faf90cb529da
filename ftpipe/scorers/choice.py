"""The known labels are ranked by likelihood, so that none is invented and an untrained model gets a fair figure."""

from ftpipe.scorers.exact import Exact


class Choice(Exact):
    ranks_labels = True

    def __str__(self) -> str:
        return "the likeliest label"
