"""Checks an export as it is served: by the prompt that a question becomes, and by the text that comes back."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftpipe.data.chat.reply_parser import Reply
from ftpipe.data.messages import Conversation, Message
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.data.sequences import Prompt
from ftpipe.data.tokenizer import load_saved_tokenizer
from ftpipe.exporters.format import ExportInputs
from ftpipe.exporters.subprocesses import Server
from ftpipe.pipeline.errors import FtpipeError

# Enough to get past a thought's opening and into an answer, and quick on a CPU.
CHECKED_TOKENS = 24


@dataclass(frozen=True)
class ServerReply:
    reply: Reply
    # None if the server does not say.
    prompt_tokens: int | None


def prompt_of(question: str, prompt_format: PromptFormat) -> Prompt:
    return prompt_format.encode(Conversation([Message.of("user", question)], [False]))


def ask(server: Server, model: str, question: str, *, is_chat: bool, **options: Any) -> ServerReply:
    """Send a question to the endpoint that the model's clients will use."""
    asked: dict[str, Any] = {"messages": [{"role": "user", "content": question}]} if is_chat else {"prompt": question}
    route = "/v1/chat/completions" if is_chat else "/v1/completions"
    answer = server.post(route, {"model": model, **asked, **options})
    try:
        choice = answer["choices"][0]
        message = choice["message"] if is_chat else {"content": choice["text"]}
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        calls = [each["function"] for each in message.get("tool_calls") or []]
    except (LookupError, TypeError, AttributeError):
        raise FtpipeError(f"{server.name} sent no answer from {route}, but: {str(answer)[:200]}") from None
    reply = Reply(message.get("content") or "", reasoning, calls, choice.get("finish_reason") == "length")
    return ServerReply(reply, (answer.get("usage") or {}).get("prompt_tokens"))


def gives(prompt_format: PromptFormat, served: Reply, expected: Reply) -> bool:
    """Return whether a served reply is `expected`, or begins with it if that was cut off."""
    markup = prompt_format.markup
    got, wanted = markup.letters(served), markup.letters(expected)
    if served.calls:
        # The server has taken the calls out of the text.
        return wanted.startswith(got) or got.startswith(wanted)
    if served.reasoning and not served.content and not (served.is_cut_off or expected.reasoning):
        # The server took the answer for a thought that never ended.
        return False
    # A server holds back the end of a cut answer where that could be the start of a tag.
    return got == wanted or (expected.is_cut_off and got.startswith(re.sub(r"<[^<>]*$", "", wanted)))


def mismatch(server: Server, question: str, served: Reply, expected: Reply) -> str:
    said = repr(served.content) + (f", after the reasoning {served.reasoning!r}" if served.reasoning else "")
    return f"Asked {question[:200]!r}, {server.name} answers {said}, and the trained model {expected.shown!r}"


def check_tokenizer(trained: ExportInputs, folder: Path) -> None:
    """Check that an export's tokenizer prompts and decodes as in training, when it is used as every server uses it."""
    own, exported = trained.prompt_format, load_saved_tokenizer(folder, trained.trust_remote_code)
    wanted = list(prompt_of(trained.question, own).ids)
    if own.is_chat:
        messages = own.chat.dialect.as_dicts([Message.of("user", trained.question)])
        ids = exported.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    else:
        # Some tokenizers add EOS to a text, which no export can change.
        ids = exported.encode(trained.question)[: len(wanted)]
    if ids != wanted:
        raise FtpipeError(f"its tokenizer prompts with {own.decode(ids)!r}, and training with {own.decode(wanted)!r}")
    for token in trained.answers.ordinary_tokens:
        if not exported.decode([token], skip_special_tokens=True):
            raise FtpipeError(f"a server would drop {own.decode([token])} from its answers")
