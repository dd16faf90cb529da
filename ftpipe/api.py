"""The public Python functions. Each imports its command when it is called, so that importing ftpipe stays light."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any, Literal

from ftpipe.pipeline.errors import FtpipeError, InputError

if TYPE_CHECKING:
    from ftpipe.config.hydra_app import HydraApp

# Overrides as on the command line, or settings by their keys, dotted or nested.
Settings = Sequence[str] | Mapping[str, Any]
# Dicts, a Dataset or a DataFrame.
Rows = Iterable[Any]
Place = str | PathLike[str]
OnStep = Callable[[dict[str, Any]], object]


def run(
    overrides: Settings = (),
    *,
    data: Rows | None = None,
    eval_data: Rows | None = None,
    on_step: OnStep | None = None,
    config_dir: Place | None = None,
    config_name: str | None = None,
) -> dict[str, Any]:
    """Run, reuse or resume what the command line would, and return run.json's record with the folder as `path`.

    `on_step` gets each new step's line of metrics.jsonl. If it raises, the run stops with a checkpoint.
    """
    from ftpipe.commands.run import run_once

    app, lines = _prepared(overrides, data, eval_data, config_dir, config_name, sweeps=False)
    return run_once(lines, app, on_step)


def sweep(
    overrides: Settings,
    *,
    data: Rows | None = None,
    eval_data: Rows | None = None,
    on_step: OnStep | None = None,
    config_dir: Place | None = None,
    config_name: str | None = None,
) -> list[dict[str, Any]]:
    """Run what `ftpipe -m` would, and return the trials' records, best first. In a mapping, a list is swept over.

    Each record has the trial's own values as `swept`. Failed trials come last, with `status` and `error`.
    """
    from ftpipe.commands.sweep import run_sweep

    app, lines = _prepared(overrides, data, eval_data, config_dir, config_name, sweeps=True)
    results, ranking = run_sweep(lines, app, on_step)
    if ranking is None:
        raise (InputError if results[0].status == InputError.exit_status else FtpipeError)(results[0].error)
    ranking.write_page("sweep.html")
    failed = [
        {"status": "failed", "error": each.error, "path": None, "swept": each.swept} for each in results if each.status
    ]
    return [*(dict(each.record) for each in ranking.runs), *failed]


def load(name: Place | Mapping[str, Any], overrides: Settings = ()) -> "Model":
    """Open a run, by its folder or its record, or a plain model. The weights load when they are first needed."""
    return Model(fspath(name["path"] if isinstance(name, Mapping) else name), overrides)


class Model:
    """What `load` returns."""

    def __init__(self, name: str, overrides: Settings) -> None:
        from ftpipe.commands.loaded import Loaded
        from ftpipe.config.python_inputs import as_overrides

        self._loaded = Loaded(name, as_overrides(overrides))

    def __repr__(self) -> str:
        return f"ftpipe.load({self._loaded.model.name!r})"

    def predict(
        self,
        prompts: Rows,
        *,
        temperature: float = 0.0,
        samples: int = 1,
        max_new_tokens: int | None = None,
        seed: int = 0,
        choice: bool | Sequence[str] | None = None,
    ) -> list[str]:
        """Answer texts, lists of messages or rows. A prompt's samples follow each other.

        `choice` holds the answers to the run's labels, or to those that it lists. Unset, that is as the run was scored.
        """
        from ftpipe.commands.predicting import Wanted

        if isinstance(choice, str):
            raise InputError('choice takes True, False or a list of labels, such as ["yes", "no"].')
        labels = [] if choice is None or isinstance(choice, bool) else [str(each) for each in choice]
        wanted = Wanted(temperature, samples, max_new_tokens, labels, seed)
        return self._loaded.predict(prompts, wanted, choice if isinstance(choice, bool) else None)

    def evaluate(
        self,
        rows: Rows | None = None,
        *,
        score: str | Callable[..., Any] | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Return what `ftpipe eval --json` prints, for these rows or else for the run's held-out ones.

        `score` is a value of eval.score, or a function with the signature of TRL's reward functions.
        """
        return self._loaded.evaluate(rows, score, dict(overrides or {}))

    def close(self) -> None:
        """Free the weights. A later call loads them again."""
        self._loaded.unload()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> Literal[False]:
        self.close()
        return False


def _prepared(
    settings: Settings, data: Any, eval_data: Any, folder: Place | None, name: str | None, *, sweeps: bool
) -> tuple["HydraApp", list[str]]:
    from ftpipe.commands.stored_rows import with_rows
    from ftpipe.config.hydra_app import HydraApp
    from ftpipe.config.python_inputs import as_overrides, without_flags

    lines, flags = without_flags(as_overrides(settings, sweeps=sweeps))
    app = HydraApp(fspath(folder) if folder else flags.config_dir, name or flags.config_name)
    return app, with_rows(app, lines, data=data, eval_data=eval_data)
