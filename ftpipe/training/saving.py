"""When the loop saves a checkpoint."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ftpipe.pipeline.reporting import Reporter, duration
from ftpipe.training.settings import TrainSettings

_LARGEST_SHARE = 0.05


class SaveClock:
    """Keeps to `train.save_minutes`. Its default gives way where training would wait over 5% of the time."""

    def __init__(self, train: TrainSettings, reporter: Reporter, now: Callable[[], float] = time.monotonic) -> None:
        self._seconds, self._may_stretch = train.save_minutes * 60, train.save_minutes == TrainSettings.save_minutes
        self._reporter, self._now, self._has_told = reporter, now, False
        # Since the last save began: when that was, and how long training has waited for it.
        self._began, self._waited = now(), 0.0

    def restart(self) -> None:
        self._began, self._waited = self._now(), 0.0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        started = self._now()
        yield
        self._waited += self._now() - started

    def is_due(self) -> bool:
        passed, affordable = self._now() - self._began, self._waited / _LARGEST_SHARE * self._may_stretch
        if self._seconds <= passed < affordable and not self._has_told:
            self._has_told = True
            self._reporter.info(
                f"  A checkpoint holds training up for {duration(self._waited)}, so one is saved every "
                f"{duration(affordable)}. Any other train.save_minutes than the default is used as given."
            )
        return passed >= max(self._seconds, affordable)
