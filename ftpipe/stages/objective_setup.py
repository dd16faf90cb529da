"""What an objective needs before the model that it trains is loaded: its rewards tried, and its teacher asked."""

from ftpipe.data.questions import Question
from ftpipe.inference.log_probs import example_set
from ftpipe.inference.session import Session
from ftpipe.runs.folder import RunFolder
from ftpipe.stages.teacher import check_teachers_length
from ftpipe.stages.tokenize import Tokenized, rows_key
from ftpipe.training.objective import ExampleSet

_ROWS_TRIED = 100


def set_up_objective(
    session: Session, tokenized: Tokenized, folder: RunFolder, *, will_train: bool
) -> ExampleSet | None:
    """Return the training rows with the teacher's predictions, if those can be known beforehand."""
    context, rows, objective = session.context, tokenized.train, session.context.config.objective.build()
    if teacher := context.teacher:
        check_teachers_length(context, tokenized.tokens.longest)
        model = teacher.model
        folder.update(teacher={"name": model.name, "revision": model.commit, "digest": model.weights_digest})
    if about := objective.about(rows):
        folder.update(objective_note=about)
    if not will_train:
        return None
    if context.rewards:
        prompts = (rows.row(at)[0] for at in range(min(len(rows), _ROWS_TRIED)))
        context.rewards.check([Question.of(each, session.decoder, session.reply_format) for each in prompts])
    if about:
        context.reporter.info(f"  {about}")
    return example_set(session, rows, rows_key(context)) if teacher and not objective.sampling else None
