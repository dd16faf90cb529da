"""Where an image lies among tokens, in a training row and in a prompt."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Media(NamedTuple):
    """The placeholder tokens `start` to `stop` of a sequence, which stand for the content with this digest."""

    start: int
    stop: int
    digest: str
    # The image's file, or its content.
    source: Path | bytes | None = None

    def moved(self, by: int) -> "Media":
        return self._replace(start=self.start + by, stop=self.stop + by)


class MediaStart(int):
    """In a prompt, this takes the place of an image's first token. Its value is negative and comes from the digest.

    Prompts with different images are therefore different lists, to whatever compares, shares or caches them.
    """

    token: int
    media: Media


def as_prompt(ids: Sequence[int], media: Sequence[Media]) -> list[int]:
    """Return the tokens together with those of the images that lie among them."""
    prompt = list(ids)
    for each in media:
        if each.stop <= len(prompt):
            prompt[each.start] = start = MediaStart(-1 - int(each.digest[:32], 16))
            start.token, start.media = ids[each.start], each
    return prompt


def split_prompt(prompt: Sequence[int]) -> tuple[list[int], tuple[Media, ...]]:
    """Return a prompt's tokens and its images. A piece of a prompt will do, if it cuts no image."""
    media = (each.media.moved(at - each.media.start) for at, each in enumerate(prompt) if isinstance(each, MediaStart))
    return [each.token if isinstance(each, MediaStart) else each for each in prompt], tuple(media)


def has_media(prompt: Sequence[int]) -> bool:
    return min(prompt, default=0) < 0
