"""Asks the server that `ftpipe serve` has started a held-out question, before any client does."""

import shlex

from ftpipe.data.chat.reply_parser import Reply
from ftpipe.exporters.format import USUAL_QUESTION
from ftpipe.exporters.servers.answer_check import CHECKED_TOKENS, ask, gives, mismatch, prompt_of
from ftpipe.exporters.servers.programs import Served
from ftpipe.exporters.subprocesses import Server
from ftpipe.open_model import OpenRun
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.runs.record import KnownAnswer
from ftpipe.runs.run import Run

_SHOWN_CHARACTERS = 200
_TEMPLATE = "merged/chat_template.jinja"


def check_server(model: OpenRun, server: Server, served: Served, export_format: str) -> str:
    """Raise if the server does not prompt and answer as the trained model does. Else return what it answered."""
    prompt_format, known = model.prompt_format, _known_answer(model)
    question, answer = known["question"], known["answer"][:_SHOWN_CHARACTERS]
    # A label is never cut.
    limit = max([CHECKED_TOKENS, *(len(text.encode()) + 1 for text in served.answers.label_texts)])
    got = ask(server, served.name, question, is_chat=prompt_format.is_chat, max_tokens=limit)
    reply, letters = got.reply, prompt_format.markup.letters(got.reply)
    sure = Reply(known["sure"][: len(letters)] if reply.is_cut_off else known["sure"], is_cut_off=True)
    prompt_tokens = len(prompt_of(question, prompt_format))
    if export_format == "merged" and has_edited_template(model):
        return f"With your edited chat template, asked {question[:_SHOWN_CHARACTERS]!r}, it answers {reply.shown!r}."
    if got.prompt_tokens not in (None, prompt_tokens):
        problem = f"{server.name} makes {got.prompt_tokens} tokens of a prompt of which training made {prompt_tokens}"
    elif not gives(prompt_format, reply, sure) or (answer.strip(" \n…") and not (letters or reply.calls)):
        problem = mismatch(server, question, reply, Reply(answer))
    else:
        said = f"Asked {question[:_SHOWN_CHARACTERS]!r}, it answers {reply.shown!r}"
        return f"{said}{_agreement(letters, prompt_format.markup.letters(Reply(answer)), answer)}."
    export = shlex.join(["ftpipe", "export", model.run.name, f"export.formats=[{export_format}]"])
    raise FtpipeError(
        f"{problem}. The server was stopped. Remove any options after --, choose another --server or a finer "
        f"export.quantization, or write the export again:\n  {export}"
    )


def _agreement(served: str, trained: str, answer: str) -> str:
    if not answer:
        return ""
    if all(one == other for one, other in zip(served, trained.removesuffix("…"), strict=False)):
        return f". The trained model begins {answer!r} too" if answer.endswith("…") else ", as the trained model does"
    return f". The trained model's answer is {answer!r}, but it is too unsure of that to judge a server by"


def _known_answer(model: OpenRun) -> KnownAnswer:
    """Return the held-out question of whose answer the model is surest, or else one whose answer is not known."""
    run = model.run

    def is_whole(known: KnownAnswer) -> bool:
        # Of a longer conversation, the run has kept only the last message.
        return digest_of(prompt_of(known["question"], model.prompt_format).ids) == known["prompt"]

    recorded = run.record.get("known_answers", []) if run.export_folder == run.path else []
    asked = next(filter(None, (each["question"] for each in run.record.get("known_answers", []))), USUAL_QUESTION)
    unknown = KnownAnswer(question=asked, prompt="", answer="", sure="")
    return max(filter(is_whole, recorded), key=lambda each: len(each["sure"]), default=unknown)


def has_edited_template(model: OpenRun) -> bool:
    """Return whether the user has changed the chat template of the run's merged model."""
    path, written = model.run.export_folder / _TEMPLATE, Run(model.run.export_folder).record.get("written", {})
    # Without a digest, as in the earliest runs, the server must still be checked.
    return _TEMPLATE in written and path.is_file() and model.context.store.digests.of(path) != written[_TEMPLATE]
