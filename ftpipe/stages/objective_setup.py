"""What an objective needs before the model that it trains is loaded: its rewards tried, and its teacher asked."""

from ftpipe.data.questions import Question
from ftpipe.data.rows.records import comparable
from ftpipe.inference.policy import ObjectiveRuntime
from ftpipe.runs.context import Context
from ftpipe.runs.writer import RunWriter
from ftpipe.scorers.rewards import names_functions
from ftpipe.stages.teacher import check_teachers_length
from ftpipe.stages.tokenize import Tokenized
from ftpipe.training.needs import Sampler
from ftpipe.training.objective import ExampleSet, need_of

_ROWS_TRIED = 100


def set_up_objective(
    runtime: ObjectiveRuntime, tokenized: Tokenized, folder: RunWriter, *, will_train: bool
) -> ExampleSet | None:
    """Return the training rows with the teacher's predictions, if those can be known beforehand."""
    context, rows, objective = runtime.context, tokenized.train, runtime.objective
    if teacher := context.teacher:
        check_teachers_length(context, tokenized.tokens.longest)
        folder.update(teacher={"name": teacher.name, "revision": teacher.commit, "digest": teacher.weights_digest})
    about, doubt = objective.notes(rows)
    if about:
        folder.update(objective_note=about)
    if not will_train:
        return None
    if context.rewards:
        prompts = (rows.row(at)[0] for at in range(min(len(rows), _ROWS_TRIED)))
        questions = [Question.of(each, tokenized.tokens) for each in prompts]
        context.rewards.check(questions)
        _warn_of_numbers_as_text(context, questions)
    if doubt:
        context.reporter.warn(doubt)
    if about:
        context.reporter.info(f"  {about}")
    return runtime.example_set(rows) if teacher and not need_of(objective, Sampler) else None


def _warn_of_numbers_as_text(context: Context, questions: list[Question]) -> None:
    """A table's cells are all text. Guessing their types would turn a code such as 007 into a number."""
    is_table = any(name in ("csv", "workbook") for source in context.data.sources for name in source.formats)
    if not (is_table and names_functions(context.config.objective.rewards)):
        return
    cells = {name: [value for each in questions if (value := each.columns.get(name))] for name in questions[0].columns}
    if found := [
        f"{name} ({values[0]!r})"
        for name, values in cells.items()
        if values and all(isinstance(each, str) and isinstance(comparable(each), float) for each in values)
    ]:
        context.reporter.warn(
            f"Your reward functions get the cells of a CSV file or a workbook as text, also those of {', '.join(found)}"
            ". Convert them there, or save the rows as JSON Lines or Parquet, which keep their types."
        )
