"""What follows the exports: their model cards, and handing them to other programs and the Hub."""

from collections.abc import Iterable
from dataclasses import dataclass

from ftpipe.exporters.format import format_named
from ftpipe.exporters.hub_upload import main_format, push
from ftpipe.pipeline.store import Entry
from ftpipe.reports.model_card import model_card
from ftpipe.runs.context import Context
from ftpipe.runs.folder import RunFolder
from ftpipe.runs.recipe import recipe_of, recipe_of_run
from ftpipe.runs.saved import SavedRun


@dataclass(frozen=True)
class Publisher:
    context: Context
    step: int
    run: RunFolder
    # Where the exports are.
    folder: RunFolder

    def write_cards(self, formats: Iterable[str]) -> None:
        """Write the model cards. They are not cached, since results can change while the weights stay."""
        for name in formats:
            if place := format_named(name).card_path:
                self.folder.publish_text(self._card(name), place)

    def publish(self, entries: dict[str, Entry]) -> list[str]:
        """Hand the exports to wherever the settings say, and list what was done."""
        settings, reporter = self.context.config.export, self.context.reporter
        done = [said for name in entries if (said := format_named(name).publish(settings, self.folder.path, reporter))]
        if settings.hub_repo:
            # From the cache, so that nothing that the user put into the run folder is uploaded.
            exports = {name: entry.folder / format_named(name).path for name, entry in entries.items()}
            with reporter.progress(f"uploading to {settings.hub_repo}"):
                address = push(settings, exports, self._card(main_format(list(exports))))
            done.append(f"uploaded to {address} ({'public' if settings.hub_public else 'private'})")
        return done

    def _card(self, name: str) -> str:
        run = SavedRun(self.run.path, self.run.record)
        # `ftpipe export` replaces some of training's settings, so only the export's come from this command.
        training, now = recipe_of_run(run), recipe_of(self.context.config, run.record)
        recipe = {key: value for key, value in training.items() if not key.startswith("export.")}
        recipe |= {key: value for key, value in now.items() if key.startswith("export.")}
        # The whole run's length, since its recipe is the whole run's.
        record = {**run.record, **self.folder.record, "training": run.record.get("training")}
        return model_card(name, recipe, record, self.step)
