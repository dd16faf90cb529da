"""Refusing a tokenizer that does not give back the text that it was given."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from ftpipe.pipeline.errors import InputError

# Plain ASCII with single spaces, which no healthy normalizer changes and no vocabulary lacks.
_TEXT = "The quick brown fox jumps over 12 lazy dogs.\nIs it far? No, it is near."


def check_round_trip(tokenizer: Any, name: str, folder: Path) -> None:
    """Raise unless decoding undoes encoding. `name` is model.name, and `folder` holds the tokenizer's files."""
    ids = tokenizer.encode(_TEXT, add_special_tokens=False)
    returned = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    if _is_the_text(returned):
        return
    if _file_alone_is_right(folder / "tokenizer.json"):
        fix = (
            f"Its tokenizer.json is right, but transformers rebuilds it as a {type(tokenizer).__name__}. Upgrade "
            'transformers, or set "tokenizer_class" to "PreTrainedTokenizerFast" in the tokenizer_config.json of a '
            "copy of the model."
        )
    else:
        fix = "Put a tokenizer.json that keeps spaces, line breaks and capitals into a copy of the model."
    raise InputError(
        f"The tokenizer of model.name={name} does not give back the text that it is given, so the model would learn "
        f"other text than the data's: {_TEXT!r} comes back as {returned!r}. {fix}"
    )


def _is_the_text(returned: str) -> bool:
    # SentencePiece and some byte-level tokenizers put a space first.
    return returned.removeprefix(" ") == _TEXT


def _file_alone_is_right(path: Path) -> bool:
    from tokenizers import Tokenizer

    with suppress(Exception):  # tokenizers raises plain Exceptions, also for a missing file.
        backend = Tokenizer.from_file(str(path))
        return _is_the_text(backend.decode(backend.encode(_TEXT, add_special_tokens=False).ids))
    return False
