"""Opening what a user names to answer with: a run, or a model from the Hub or a folder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from ftpipe.commands.reopen import guarded, refuse_idle, using
from ftpipe.commands.usable import Usable
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.overrides import literal
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.models.hub import is_hub_id
from ftpipe.pipeline.files import user_path
from ftpipe.reports.console import Display
from ftpipe.runs.context import Context
from ftpipe.runs.run import Run
from ftpipe.stages.preflight import check_machine, check_model, check_precision

_OF_A_PLAIN_MODEL = ("model.revision", "model.chat_template", "method")


@contextmanager
def opened(
    name: str, overrides: Sequence[str], also_open: Sequence[str], *, is_guarded: bool = True
) -> Iterator[Usable]:
    if _means_a_run(name):
        with using(name, overrides, also_open, is_guarded=is_guarded) as run:
            yield run
        return
    refuse_idle(overrides, [*also_open, *_OF_A_PLAIN_MODEL], "a model")
    config = compose(HydraApp(), [f"model.name={literal(name)}", *overrides]).config
    with guarded(config, Path.cwd()):
        context = Context(config, Display(config.log_level))
        check_machine(context)
        check_model(context)
        check_precision(context, config.model.name, context.model, trains=False)
        images = context.data.image_setup(keeps_copies=False)
        model = Usable(name, context, PromptFormat.from_model(context.model, config.model, config.data, images), None)
    with guarded(config, Path.cwd()) if is_guarded else nullcontext():
        yield model


def _means_a_run(name: str) -> bool:
    path = user_path(name)
    if Run.as_model(name) or (not path.exists() and Run.exists(name)):
        return True
    # What is neither gets the message that suggests a run's name.
    return not (path / "config.json").is_file() and (path.exists() or not is_hub_id(name))
