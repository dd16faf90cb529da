"""The public Python functions. Each imports its command when it is called, so that importing ftpipe stays light."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from numbers import Real
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from ftpipe.pipeline.errors import FtpipeError, InputError

if TYPE_CHECKING:
    from ftpipe.commands.predict import Predictor
    from ftpipe.config.hydra_app import HydraApp
    from ftpipe.runs.context import Context

# Overrides as on the command line, or settings by their keys, dotted or nested.
Settings = Sequence[str] | Mapping[str, Any]
# Dicts, a Dataset or a DataFrame.
Rows = Iterable[Any]
Place = str | PathLike[str]
OnStep = Callable[[dict[str, Any]], object]
# The settings that `load` takes, beside the device and the cache.
_MODEL_READS = ("data.system", "data.template_args", "data.max_pixels", "data.fetch_images")


def run(
    overrides: Settings = (),
    *,
    data: Rows | None = None,
    eval_data: Rows | None = None,
    on_step: OnStep | None = None,
    config_dir: Place | None = None,
    config_name: str | None = None,
) -> dict[str, Any]:
    """Train as the `ftpipe` command would, reusing or resuming earlier work, and return the run's record.

    The record is the content of run.json, plus the run folder as `path`. `on_step` is called with each new step's line
    of metrics.jsonl, as a dict. If it raises, the run saves a checkpoint and stops.
    """
    from ftpipe.commands.run import run_once

    app, lines = _app_and_overrides(overrides, data, eval_data, config_dir, config_name, sweeps=False)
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
    """Run a sweep as `ftpipe -m` would, and return the trials' records, best first.

    If `overrides` is a mapping, its list values are swept. Each record has the trial's values of the swept settings as
    `swept`, and `is_tied` says whether it shares the first place. Failed trials come last, with `status` and `error`.
    """
    from ftpipe.commands.sweep import run_sweep

    app, lines = _app_and_overrides(overrides, data, eval_data, config_dir, config_name, sweeps=True)
    results, ranking = run_sweep(lines, app, on_step)
    if ranking is None:
        raise (InputError if results[0].status == InputError.exit_status else FtpipeError)(results[0].error)
    ranking.write_page("sweep.html")
    failed = [
        {"status": "failed", "error": each.error, "path": None, "swept": each.swept} for each in results if each.status
    ]
    return [*({**each.record, "is_tied": each in ranking.tied} for each in ranking.runs), *failed]


def load(name: Place | Mapping[str, Any], overrides: Settings = ()) -> "Model":
    """Open a run (by its folder, or the record that `run` returned), a model folder or a Hub id.

    The weights are loaded when they are first needed.
    """
    if not isinstance(place := name.get("path") if isinstance(name, Mapping) else name, str | PathLike):
        raise InputError("load takes a run's folder, the record of a run that has one, a model's folder or a Hub id.")
    return Model(fspath(place), overrides)


class Model:
    """A run's model or a pretrained model, from `load`. Its weights stay loaded from the first answer until `close`."""

    def __init__(self, name: str, overrides: Settings) -> None:
        from ftpipe.config.api_arguments import as_overrides
        from ftpipe.open_model import open_model

        name, lines = _full_name(name), as_overrides(overrides)
        # The first lasts as long as this object, and the second until `close`.
        self._opened, self._loaded = ExitStack(), ExitStack()
        # Left to the garbage collector, this could run at exit, when the modules that it needs are gone.
        weakref.finalize(self, self._loaded.close)
        self._model = self._opened.enter_context(open_model(name, lines, _MODEL_READS, is_scoped=False))
        self._overrides = _with_full_paths(lines, self._model.context)
        self._predictor: Predictor | None = None

    def __repr__(self) -> str:
        return f"ftpipe.load({self._model.name!r})"

    @overload
    def predict(
        self,
        prompts: Rows,
        *,
        temperature: float = ...,
        samples: int = ...,
        max_new_tokens: int | None = ...,
        seed: int = ...,
        choice: bool | Sequence[str] | None = ...,
        confidence: Literal[False] = ...,
    ) -> list[str]: ...

    @overload
    def predict(
        self, prompts: Rows, *, choice: bool | Sequence[str] | None = ..., confidence: Literal[True]
    ) -> list[dict[str, Any]]: ...

    def predict(
        self,
        prompts: Rows,
        *,
        temperature: float = 0.0,
        samples: int = 1,
        max_new_tokens: int | None = None,
        seed: int = 0,
        choice: bool | Sequence[str] | None = None,
        confidence: bool = False,
    ) -> list[str] | list[dict[str, Any]]:
        """Generate answers for texts, conversations or rows. Return one flat list, with each prompt's samples adjacent.

        `choice=True` restricts the answers to the run's class labels, a list restricts them to those labels, and False
        allows free text. By default, a classifier's are restricted, unless `temperature`, `samples` or
        `max_new_tokens` is changed.

        With `confidence=True`, each answer is a dict of the `prediction` and its `confidence`, which is the calibrated
        probability that the label is right.
        """
        from ftpipe.commands.predict import CONFIDENCE, GenerationOptions, Predictor, predict_list, with_labels
        from ftpipe.config.api_arguments import as_builtin, as_integer
        from ftpipe.data.rows.records import PREDICTION
        from ftpipe.runs.context import command_scope

        choice = as_builtin(choice)
        if choice == [] or not isinstance(choice, bool | list | None):
            raise InputError('choice takes True, False or a list of labels, such as ["yes", "no"].')
        if not isinstance(temperature, Real):
            raise InputError(f"temperature must be a number, not {temperature!r}.")
        options = GenerationOptions(
            as_builtin(temperature),
            as_integer(samples, "samples"),
            None if max_new_tokens is None else as_integer(max_new_tokens, "max_new_tokens"),
            list(dict.fromkeys(map(str, choice))) if isinstance(choice, list) else [],
            as_integer(seed, "seed"),
        )
        with command_scope(self._model.context.config, Path.cwd()):
            options = with_labels(
                options, self._model, choice if isinstance(choice, bool) else None, confidence=confidence
            )
            if self._predictor is None:
                self._predictor = Predictor(self._model, self._loaded.enter_context(self._model.loaded()))
            predictions = predict_list(self._predictor, prompts, options)
        if confidence:
            return [{PREDICTION: each.text or "", CONFIDENCE: each.confidence} for each in predictions]
        return [each.text or "" for each in predictions]

    def evaluate(
        self,
        rows: Rows | None = None,
        *,
        score: str | Callable[..., Any] | None = None,
        overrides: Settings | None = None,
    ) -> dict[str, Any]:
        """Return what `ftpipe eval --json` prints, for these rows or else for the run's held-out ones.

        `score` is a value of eval.score, or a function with the signature of TRL's reward functions.
        """
        from ftpipe.commands.eval import evaluate_named
        from ftpipe.config.api_arguments import as_overrides, store_rows
        from ftpipe.config.overrides import key_of, literal
        from ftpipe.scorers.function import FunctionScorer

        self._model.context.model.watch.check()
        # The base is evaluated too, and two copies might not fit.
        self.close()
        model, function = self._model, FunctionScorer.of(score) if callable(score) else None
        scorer = {} if score is None else {"eval.score": "exact" if function else score}
        own = [*as_overrides(() if overrides is None else overrides), *as_overrides(scorer)]
        # A later value takes the place of an earlier one.
        lines = list({key_of(line): line for line in (*self._overrides, *own)}.values())
        if rows is not None:
            lines.append(f"data.path={literal(store_rows(rows, 'rows', model.context.store.root))}")
        name = model.run.name if model.run else model.name
        return evaluate_named(name, model.run, lines, model.context.reporter, scorer=function).result

    def close(self) -> None:
        """Free the weights. A later call loads them again."""
        self._predictor = None
        self._loaded.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> Literal[False]:
        self.close()
        return False


def _full_name(name: str) -> str:
    """Return a name for a model or a run that still means it after a change of the working folder."""
    from ftpipe.pipeline.atomic_files import user_path
    from ftpipe.runs.run import Run

    if (path := user_path(name)).exists():
        # A link, such as a sweep's `best`, may later lead to another run.
        return str(path.resolve() if path.is_dir() else path.absolute())
    return Run.open(name).name if Run.exists(name) else name


def _with_full_paths(lines: list[str], context: "Context") -> list[str]:
    """Return the overrides of an opened model, followed by the full paths of the places that they or a default name."""
    from ftpipe.config.api_arguments import as_overrides
    from ftpipe.config.overrides import key_of
    from ftpipe.data.tokenizer import is_template_file

    model, typed, full = context.config.model, set(map(key_of, lines)), {"cache": str(context.store.root)}
    if "model.name" in typed:
        full["model.name"] = _full_name(model.name)
    if "model.chat_template" in typed and model.chat_template and is_template_file(model.chat_template):
        full["model.chat_template"] = _full_name(model.chat_template)
    return [*lines, *as_overrides(full)]


def _app_and_overrides(
    settings: Settings, data: Any, eval_data: Any, folder: Place | None, name: str | None, *, sweeps: bool
) -> tuple["HydraApp", list[str]]:
    from ftpipe.config.api_arguments import as_overrides, with_rows, without_flags
    from ftpipe.config.hydra_app import HydraApp

    lines, flags = without_flags(as_overrides(settings, sweeps=sweeps))
    app = HydraApp(fspath(folder) if folder else flags.config_dir, name or flags.config_name)
    return app, with_rows(app, lines, data, eval_data)
