"""Loading and checking a model's tokenizer, the bundled chat templates, and encoding text with character offsets."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ftpipe.data.rows.records import RowError
from ftpipe.models.files import ModelFiles
from ftpipe.pipeline.atomic_files import read_json, user_path
from ftpipe.pipeline.errors import InputError, first_line

_CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
# Cutting a text can change its last few tokens, so this many more are read than are needed.
_MARGIN = 64
# Plain ASCII with single spaces, which no healthy normalizer changes and no vocabulary lacks.
_TEXT = "The quick brown fox jumps over 12 lazy dogs.\nIs it far? No, it is near."
# SentencePiece and some byte-level tokenizers put a space first when they decode.
_RETURNED_TEXTS = (_TEXT, f" {_TEXT}")

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# It needs no new tokens. A system prompt takes the place of the opening sentences.
ALPACA = (
    "{% if messages[0]['role'] != 'system' %}"
    "{{ 'Below is an instruction that describes a task. Write a response that appropriately completes the request.' }}"
    "{% endif %}"
    "{% for message in messages %}"
    "{% if message['role'] == 'system' %}{{ message['content'] }}"
    "{% elif message['role'] == 'user' %}{{ '\\n\\n### Instruction:\\n' + message['content'] }}"
    "{% elif message['role'] == 'assistant' %}{{ '\\n\\n### Response:\\n' + message['content'] + eos_token }}"
    "{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\n### Response:\\n' }}{% endif %}"
)
BUNDLED_TEMPLATES = {"chatml": CHATML, "alpaca": ALPACA}


def chosen_template(choice: str | None) -> str | None:
    """Return the Jinja text of the template that model.chat_template names, or None to keep the tokenizer's."""
    if choice is None or choice in BUNDLED_TEMPLATES:
        return BUNDLED_TEMPLATES[choice] if choice else None
    try:
        return user_path(choice).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"Cannot read model.chat_template={choice} (looked from {Path.cwd()}): {first_line(error)}. "
            "Give chatml, alpaca, or a Jinja file in UTF-8."
        ) from None


def load_tokenizer(model: ModelFiles, trust_remote_code: bool) -> Any:
    try:
        tokenizer = load_saved_tokenizer(model.tokenizer_folder, trust_remote_code)
    except Exception as error:  # tokenizers raises plain Exceptions.
        model.watch.check()
        configs = (read_json(model.tokenizer_folder / name) or {} for name in ("tokenizer_config.json", "config.json"))
        if not trust_remote_code and "trust_remote_code" in str(error) and any(c.get("auto_map") for c in configs):
            raise InputError(
                f"model.name={model.name} comes with Python code of its own. If you trust it, add "
                "model.trust_remote_code=true."
            ) from None
        raise InputError(
            f"Cannot load the tokenizer of model.name={model.name}: {first_line(error)} "
            "Check that the model's folder holds its tokenizer files."
        ) from None
    # Without its files, a tokenizer class still loads, knowing its special tokens only.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(
            f"model.name={model.name} has no tokenizer that reports where each token stands in the text, which "
            "labels need. Save a tokenizer.json into the model's folder."
        )
    # A multimodal model may keep its template where only its processor looks.
    for name in ("chat_template.json", "processor_config.json"):
        stored = read_json(model.tokenizer_folder / name) or {}
        tokenizer.chat_template = tokenizer.chat_template or stored.get("chat_template")
    model.watch.check()
    _check_round_trip(tokenizer, model)
    return tokenizer


def load_saved_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    # Where mistral-common is installed, a tekken.json would get a class that has no offsets and no Jinja template.
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, mistral_format=False)


def use_template(tokenizer: Any, template: str) -> None:
    if template == CHATML:
        add_special_tokens(tokenizer, _CHATML_TOKENS)
    # A model that was pretrained with a first token does much worse without it.
    if template in BUNDLED_TEMPLATES.values() and tokenizer.bos_token_id in leading_ids(tokenizer):
        template = "{{ bos_token }}" + template
    tokenizer.chat_template = template


def add_special_tokens(tokenizer: Any, texts: Iterable[str]) -> None:
    from tokenizers import AddedToken

    known = tokenizer.get_added_vocab()
    missing = [AddedToken(text, special=True, normalized=False) for text in texts if text not in known]
    tokenizer.add_tokens(missing, special_tokens=True)


def leading_ids(tokenizer: Any) -> list[int]:
    """Return the token ids, such as BOS, that the tokenizer puts before any text."""
    plain, dressed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    return list(dressed[: dressed.index(plain[0])]) if plain else []


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of these texts, the longest first."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Vocabulary:
    """A tokenizer's added and special tokens, and a way to encode text without automatic BOS or EOS."""

    def __init__(self, tokenizer: Any) -> None:
        from tokenizers import Tokenizer

        added = {number: token for number, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self.added: dict[int, str] = {number: token.content for number, token in added.items()}
        self.special: list[str] = [token.content for token in added.values() if token.special]
        self.leading = leading_ids(tokenizer)
        self.eos: int | None = tokenizer.eos_token_id
        # A copy without what a saved tokenizer can carry along: truncation, padding and the trimming of offsets.
        backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None
        self._backend = backend

    def encode(self, text: str, enough: int | None = None) -> Any:
        """Return the text's token ids and offsets. To save time, a long text is cut soon after `enough` tokens."""
        size = len(text) if enough is None else 8 * (enough + _MARGIN)
        while True:
            piece = text[:size]
            try:
                piece.encode()
            except UnicodeEncodeError as error:
                raise RowError(f"the text holds {piece[error.start]!a}, which is half of a character") from None
            encoded = self._backend.encode(piece, add_special_tokens=False)
            if enough is None or size >= len(text) or len(encoded) > enough + _MARGIN:
                return encoded
            size *= 2

    def added_in(self, text: str) -> list[int]:
        return sorted(self.added.keys() & set(self.encode(text).ids))


def _check_round_trip(tokenizer: Any, model: ModelFiles) -> None:
    """Refuse a tokenizer whose decoding does not undo its encoding."""
    ids = tokenizer.encode(_TEXT, add_special_tokens=False)
    returned = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    if returned in _RETURNED_TEXTS:
        return
    if _file_alone_is_right(model.tokenizer_folder / "tokenizer.json"):
        fix = (
            f"Its tokenizer.json is right, but transformers rebuilds it as a {type(tokenizer).__name__}. Upgrade "
            'transformers, or set "tokenizer_class" to "PreTrainedTokenizerFast" in the tokenizer_config.json of a '
            "copy of the model."
        )
    else:
        fix = "Put a tokenizer.json that keeps spaces, line breaks and capitals into a copy of the model."
    raise InputError(
        f"The tokenizer of model.name={model.name} does not give back the text that it is given, so the model would "
        f"learn other text than the data's: {_TEXT!r} comes back as {returned!r}. {fix}"
    )


def _file_alone_is_right(path: Path) -> bool:
    from tokenizers import Tokenizer

    with suppress(Exception):  # tokenizers raises plain Exceptions, also for a missing file.
        backend = Tokenizer.from_file(str(path))
        return backend.decode(backend.encode(_TEXT, add_special_tokens=False).ids) in _RETURNED_TEXTS
    return False
