"""Loading and checking a model's tokenizer, the bundled chat templates, and encoding text with character offsets."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ftpipe.data.rows.records import RowError
from ftpipe.models.files import ModelFiles
from ftpipe.models.settings import ModelSettings
from ftpipe.pipeline.atomic_files import read_json, user_path
from ftpipe.pipeline.errors import InputError, first_line

TOKEN_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
_CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
# Unicode keeps this character for a program's own use. Inside the spelling of an added token, it makes that plain text.
TOKEN_BREAK = "\ufdd0"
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
INPUT_HEADING = "\n\n### Input:\n"
# The original Alpaca prompt, whose first sentence says whether the instruction has an input under that heading.
STANFORD_ALPACA = ALPACA.replace(
    "a task.",
    f"a task' + (', paired with an input that provides further context' if {INPUT_HEADING!r} in "
    "messages[0]['content'] else '') + '.",
)
# The messages one after another, with nothing between them but an EOS after each answer.
PLAIN = (
    "{% for message in messages %}{{ message['content'] }}"
    "{% if message['role'] == 'assistant' and not message['content'].endswith(eos_token) %}{{ eos_token }}{% endif %}"
    "{% endfor %}"
)
BUNDLED_TEMPLATES = {"chatml": CHATML, "alpaca": ALPACA, "stanford_alpaca": STANFORD_ALPACA, "plain": PLAIN}


def is_template_file(choice: str) -> bool:
    """Return whether a value of model.chat_template is a path, and neither a bundled template's name nor Jinja text."""
    return choice not in BUNDLED_TEMPLATES and "{%" not in choice


def chosen_template(choice: str | None) -> str | None:
    """Return the Jinja text of the template that model.chat_template names, or None to keep the tokenizer's."""
    if choice is None or not is_template_file(choice):
        return choice and BUNDLED_TEMPLATES.get(choice, choice)
    try:
        return user_path(choice).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"Cannot read model.chat_template={choice} (looked from {Path.cwd()}): {first_line(error)}. "
            f"Give {', '.join(BUNDLED_TEMPLATES)}, or a Jinja file in UTF-8."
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


def add_own_tokens(tokenizer: Any, model: ModelSettings) -> None:
    """Give a tokenizer the tokens that the `model` settings name."""
    from tokenizers import AddedToken

    for role, text in (model.token_roles or {}).items():
        if role not in TOKEN_ROLES:
            raise InputError(f"model.token_roles has {role}, which is none of {', '.join(TOKEN_ROLES)}. Remove it.")
        tokenizer.add_special_tokens({role: AddedToken(text, special=True, normalized=False)})
    add_special_tokens(tokenizer, model.added_tokens or [], is_special=False)
    add_special_tokens(tokenizer, model.special_tokens or [])


def add_special_tokens(tokenizer: Any, texts: Iterable[str], *, is_special: bool = True) -> None:
    from tokenizers import AddedToken

    known = tokenizer.get_added_vocab()
    missing = [AddedToken(text, special=is_special, normalized=False) for text in texts if text not in known]
    tokenizer.add_tokens(missing, special_tokens=is_special)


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
            backend = self._breaking_backend if TOKEN_BREAK in piece else self._backend
            encoded = backend.encode(piece, add_special_tokens=False)
            if enough is None or size >= len(text) or len(encoded) > enough + _MARGIN:
                return encoded
            size *= 2

    @cached_property
    def _breaking_backend(self) -> Any:
        """Return a copy of the tokenizer that drops each TOKEN_BREAK, once it has looked for the added tokens."""
        from tokenizers import Tokenizer, pre_tokenizers

        backend = Tokenizer.from_str(self._backend.to_str())
        steps = pre_tokenizers.Split(TOKEN_BREAK, "removed"), backend.pre_tokenizer
        backend.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
        return backend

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
