"""What `ftpipe.load` keeps: a model that is loaded at its first answer, and stays so."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ftpipe.commands import eval as evaluation
from ftpipe.commands.labels import with_labels
from ftpipe.commands.opening import opened
from ftpipe.commands.predicting import Predictor, Wanted
from ftpipe.commands.reopen import Reopened, guarded, key_of
from ftpipe.commands.stored_rows import stored
from ftpipe.config.overrides import literal
from ftpipe.config.python_inputs import as_overrides, json_lines
from ftpipe.data.rows.detection import SAMPLE_ROWS, PromptShape, detect_prompt
from ftpipe.data.rows.records import BINARY_URL_PREFIX, RowError, parse_record
from ftpipe.pipeline.errors import InputError
from ftpipe.scorers.function import Function

_OPEN = ("data.system", "data.template_args", "data.max_pixels", "data.fetch_images")


class Loaded:
    def __init__(self, name: str, overrides: Sequence[str]) -> None:
        self._overrides, self._loaded = list(overrides), ExitStack()
        self._predictor: Predictor | None = None
        self._lasting = ExitStack()
        self.model = self._lasting.enter_context(opened(name, overrides, _OPEN, is_guarded=False))
        # So that it still opens after a change of folder.
        self._name = self.model.saved.name if isinstance(self.model, Reopened) else name

    def predict(self, prompts: Any, wanted: Wanted, choice: bool | None) -> list[str]:
        with guarded(self.model.context.config, Path.cwd()):
            wanted = with_labels(wanted, self.model, choice)
            predictor, rows = self._open_predictor(), _as_records(prompts)
            shapes = self._shapes(rows)
            ids = []
            for number, row in enumerate(rows, 1):
                try:
                    ids.append(predictor.prompt(shapes[_kind_of(row)].read(row), wanted))
                except RowError as error:
                    raise InputError(f"Prompt {number:,}: {error}.") from None
            return [text or "" for _, own in predictor.answers(enumerate(ids), len(ids), wanted) for text in own]

    def evaluate(self, rows: Any, score: str | Callable[..., Any] | None, settings: dict[str, Any]) -> dict[str, Any]:
        # Its base is evaluated too, and two copies might not fit.
        self.unload()
        context, function = self.model.context, Function.of(score) if callable(score) else None
        lines = as_overrides(settings | ({} if score is None else {"eval.score": "exact" if function else score}))
        if rows is not None:
            lines.append(f"data.path={literal(stored(rows, 'rows', context.store.root))}")
        run = self.model.saved if isinstance(self.model, Reopened) else None
        lines = evaluation.eval_overrides([*self._overrides, *lines], run, context.reporter)
        with opened(self._name, lines, evaluation.OPEN) as model:
            return evaluation.compare_with_base(model, set(map(key_of, lines)), function).result

    def unload(self) -> None:
        self._predictor = None
        self._loaded.close()

    def _open_predictor(self) -> Predictor:
        if self._predictor is None:
            loaded = self._loaded.enter_context(self.model.loaded())
            self._predictor = Predictor(self.model, loaded, set(map(key_of, self._overrides)))
        return self._predictor

    def _shapes(self, rows: list[dict[str, Any]]) -> dict[str, PromptShape]:
        """Detect the prompt of texts, conversations and rows apart, since a list may mix them."""
        samples: dict[str, list[dict[str, Any]]] = {}
        for row in rows:
            samples.setdefault(_kind_of(row), []).append(row)
        columns = self.model.tokens.columns
        shapes = {kind: detect_prompt(each[:SAMPLE_ROWS], None, columns, "prompts") for kind, each in samples.items()}
        for kind, each in samples.items():
            for name in shapes[kind].unread(each[:SAMPLE_ROWS]):
                if any(BINARY_URL_PREFIX in str(row.get(name))[:100] for row in each):
                    raise InputError(f"The column {name} holds images that would not be read. Call it image or images.")
        return shapes


def _as_records(prompts: Any) -> list[dict[str, Any]]:
    if isinstance(prompts, str):
        raise InputError('predict takes a list of prompts, and returns a list. Write predict(["a prompt"])[0].')
    is_table = (
        hasattr(prompts, "columns")
        or hasattr(prompts, "features")
        or hasattr(prompts, "keys") != hasattr(prompts, "dtype")
    )
    if not is_table and hasattr(prompts, "notna"):
        # pandas reads a blank cell as NaN.
        prompts = prompts.astype(object).where(prompts.notna(), "")
    rows = prompts if is_table else ({"prompt": each} if isinstance(each, str) else each for each in prompts)
    records = []
    for number, line in enumerate(json_lines(rows, "prompts"), 1):
        try:
            records.append(parse_record(line.encode()))
        except RowError as error:
            raise InputError(f"Prompt {number:,}: {error}.") from None
    return records


def _kind_of(row: dict[str, Any]) -> str:
    return json.dumps([*row]) if [*row] in (["prompt"], ["messages"]) else "row"
