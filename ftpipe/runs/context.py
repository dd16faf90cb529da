"""What every stage of one run is given."""

from functools import cached_property
from pathlib import Path

from ftpipe.data.sources.locating import Source, locate_evaluation_data, locate_training_data
from ftpipe.distributed.rpc import WorkerGroup
from ftpipe.models.files import ModelFiles
from ftpipe.pipeline.reporting import Reporter
from ftpipe.pipeline.store import Store
from ftpipe.reports.trackers.feeders import Feeders
from ftpipe.runs.chaining import model_of
from ftpipe.runs.settings import Config


class Context:
    def __init__(self, config: Config, reporter: Reporter) -> None:
        assert config.cache and config.data_cache
        self.config, self.reporter = config, reporter
        # The ranks, under an engine that has several.
        self.workers: WorkerGroup | None = None
        # What feeds the trackers, from the first step until the run's final figures are known.
        self.feeders: Feeders | None = None
        self.store = Store(Path(config.cache).expanduser().absolute(), reporter)
        self.data_store = Store(Path(config.data_cache).expanduser().absolute(), reporter)

    @cached_property
    def sources(self) -> list[Source]:
        return locate_training_data(self.config.data, self.store)

    @cached_property
    def eval_sources(self) -> list[Source]:
        return locate_evaluation_data(self.config.data, self.store)

    @cached_property
    def model(self) -> ModelFiles:
        return model_of(self.config.model, self.store)
