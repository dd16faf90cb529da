"""Digests of rows that ignore case and spacing, by which twins are found: rows with one prompt, or one opening."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial

from ftpipe.data.images import ImageSetup, content_digest, is_address
from ftpipe.data.messages import Conversation, ImagePart, Message, TextPart, ToolCall
from ftpipe.data.rows.column_roles import RowContent
from ftpipe.data.rows.records import RowError
from ftpipe.data.rows.row_types import Document, Pair, Pretokenized, PromptOnly, Rated

_SPACE_BETWEEN_DIGITS = re.compile(r" (?<=\d )(?=\d)")


def prefix_digests(content: RowContent, folder: str, read_images: Mapping[str, str] | None = None) -> list[int]:
    """Return a 64-bit digest of each prefix of a row, from its first prompt to the whole row with its answers.

    Run folders store these values, so they must not change. `folder` is where the row's image paths start, and
    `read_images` has the digests of any that were read already.
    """
    running, digests = hashlib.blake2b(digest_size=8), []
    for part in _parts(content, partial(_image_digest, folder=folder, known=read_images or {})):
        running.update(part.encode(errors="replace"))
        digests.append(int.from_bytes(running.digest(), "big"))
    return digests


def _parts(content: RowContent, image_digest: Callable[[str], str]) -> Iterator[str]:
    """Yield a row as normalized text: first all up to the end of its first prompt, then each further message."""
    if isinstance(content, Document):
        yield from filter(None, [_normalized(content.text)])
    elif isinstance(content, Pretokenized):
        start = content.loss_mask.index(True) if True in content.loss_mask else 0
        # One token without a loss is the BOS, and no prompt.
        yield from map(str, [content.ids[:start], content.ids[start:]] if start > 1 else [content.ids])
    else:
        documents = _conversation_of(content).variables.get("documents")
        opening, has_prompt = _normalized(json.dumps(documents, default=str)) if documents else "", False
        for message in content.messages:
            opening += _message_text(message, image_digest)
            has_prompt = has_prompt or message.role not in ("system", "assistant")
            if has_prompt:
                yield opening
                opening = ""


def _conversation_of(content: Conversation | Pair | Rated | PromptOnly) -> Conversation:
    if isinstance(content, Pair):
        return content.chosen
    if isinstance(content, Rated):
        return content.conversation
    return content.history if isinstance(content, PromptOnly) else content


def _message_text(message: Message, image_digest: Callable[[str], str]) -> str:
    # Reasoning is left out, since logs drop it from the earlier turns of a conversation.
    texts = [f"\n{message.role}\n"]
    for part in message.parts:
        if isinstance(part, TextPart):
            texts.append(_normalized(part.text))
        elif isinstance(part, ImagePart):
            texts.append(image_digest(part.source))
        elif isinstance(part, ToolCall):
            texts.append(_normalized(json.dumps([part.name, part.arguments], sort_keys=True, default=str)))
    return "".join(texts)


def _normalized(text: str) -> str:
    """Fold the case and remove white space, except that "1 23" stays apart from "12 3"."""
    return _SPACE_BETWEEN_DIGITS.sub("\t", " ".join(text.casefold().split())).replace(" ", "")


def _image_digest(source: str, folder: str, known: Mapping[str, str]) -> str:
    """Identify an image by its bytes, or by its name if it is on the web or cannot be read."""
    if not is_address(source):
        with suppress(RowError):
            return known.get(source) or content_digest(ImageSetup().read(source, folder))
    return source
