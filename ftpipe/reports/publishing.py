"""What follows the exports: their model cards, and handing them to Ollama and the Hub."""

from collections.abc import Callable

from ftpipe.exporters.pushing import main_format, push
from ftpipe.exporters.settings import PATHS
from ftpipe.pipeline.files import write_text
from ftpipe.pipeline.store import Entry
from ftpipe.reports.model_card import CARD, model_card
from ftpipe.runs.context import Context
from ftpipe.runs.folder import RunFolder
from ftpipe.runs.recipe import recipe_of, recipe_of_run
from ftpipe.runs.saved import SavedRun

_CARDS = {"adapter": f"{PATHS['adapter']}/{CARD}", "merged": f"{PATHS['merged']}/{CARD}", "gguf": f"{PATHS['gguf']}.md"}


def card_maker(context: Context, step: int, run: SavedRun, folder: RunFolder) -> Callable[[str], str]:
    """Training's settings come from the run, since `ftpipe export` replaces some. The export's are this command's."""

    def card_of(name: str) -> str:
        training, now = recipe_of_run(run), recipe_of(context.config, run.record)
        recipe = {key: value for key, value in training.items() if not key.startswith("export.")}
        recipe |= {key: value for key, value in now.items() if key.startswith("export.")}
        # The whole run's length, since its recipe is the whole run's.
        record = {**run.record, **folder.record, "training": run.record.get("training")}
        return model_card(name, recipe, record, step)

    return card_of


def write_cards(card_of: Callable[[str], str], folder: RunFolder, entries: dict[str, Entry]) -> None:
    """Not cached: they tell results, such as the held-out loss, that can change while the weights stay."""
    for name in entries.keys() & _CARDS.keys():
        path, card = folder.path / _CARDS[name], card_of(name)
        if not path.is_file() or path.read_bytes() != card.encode():
            write_text(path, card)


def publish(context: Context, card_of: Callable[[str], str], folder: RunFolder, entries: dict[str, Entry]) -> list[str]:
    """Says what it did."""
    settings, done = context.config.export, []
    if settings.ollama_name:
        from ftpipe.exporters.ollama.export import register

        register(folder.path, settings.ollama_name, context.reporter)
        done.append(f"registered with Ollama as {settings.ollama_name}")
    if settings.hub_repo:
        # From the cache, so that nothing that the user put into the run folder is uploaded.
        exports = {name: entry.folder / PATHS[name] for name, entry in entries.items()}
        with context.reporter.progress(f"uploading to {settings.hub_repo}"):
            address = push(settings, exports, card_of(main_format(list(exports))))
        done.append(f"uploaded to {address} ({'public' if settings.hub_public else 'private'})")
    return done
