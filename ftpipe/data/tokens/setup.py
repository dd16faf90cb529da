"""Setting up the encoder for a model, and finding the special tokens and the system prompt that its rows use."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ftpipe.data.images import ImageSetup
from ftpipe.data.rows.records import RowError, parse_record
from ftpipe.data.settings import TEMPLATE_DATE, TEMPLATE_VARIABLES, DataSettings
from ftpipe.data.sources.source import Feed
from ftpipe.data.tokenizer import add_special_tokens, load_tokenizer, use_template
from ftpipe.data.tokens.encoder import Encoder
from ftpipe.models.files import ModelFiles
from ftpipe.models.settings import CONVERSATIONS, ModelSettings
from ftpipe.pipeline.applicability import enforce_facts

_ROWS_SEARCHED_FOR_A_SYSTEM_PROMPT = 16


def open_encoder(
    files: ModelFiles,
    model: ModelSettings,
    template: str | None,
    data: DataSettings,
    max_length: int,
    has_chat: bool,
    images: ImageSetup | None = None,
) -> tuple[Encoder, bool]:
    """Return the encoder, and whether its template or its special tokens are other than the model's own."""
    enforce_facts(data, {CONVERSATIONS: has_chat}, "data")
    enforce_facts(model, {CONVERSATIONS: has_chat}, "model")
    tokenizer = load_tokenizer(files, model.trust_remote_code)
    own = tokenizer.chat_template, len(tokenizer)
    if template is not None:
        use_template(tokenizer, template)
    add_special_tokens(tokenizer, model.special_tokens or [])
    encoder = Encoder(tokenizer, data, max_length, model.special_tokens or [], images)
    # Probing the template here refuses an unusable one before any row is read.
    shows_date = has_chat and encoder.chat.renderer.shows_date
    variables = [name for name in data.template_args or {} if encoder.chat.renderer.reads(name)]
    enforce_facts(data, {TEMPLATE_DATE: shows_date, TEMPLATE_VARIABLES: variables}, "data")
    return encoder, (tokenizer.chat_template, len(tokenizer)) != own


def common_system(feed: Feed, target: int | None) -> str | None:
    """Return the system prompt that the first rows share, if they do."""
    prompts = set()
    limits = _ROWS_SEARCHED_FOR_A_SYSTEM_PROMPT, target, feed.length
    for row in feed.read(0, min(filter(None, limits))):
        with suppress(RowError):
            first = getattr(row.shape.read(parse_record(row.payload)), "messages", [])[:1]
            prompts.add(next((each.text for each in first if each.role == "system" and not each.images), None))
    return prompts.pop() if len(prompts) == 1 else None


def special_tokens(
    encoder: Encoder, occurring: Callable[[set[int]], set[int]], *, has_conversations: bool, has_text: bool
) -> dict[str, Any]:
    """Find the tokens that end an answer, and those that the template emits. Rare ones count if `occurring`."""
    vocabulary = encoder.vocabulary
    stops: list[int | None] = []
    emitted: set[int] = set()
    spelt = None
    if has_conversations:
        chat = encoder.chat
        emitted = set(vocabulary.added_in(chat.plain_sample()))
        emitted |= occurring(set(vocabulary.added_in(chat.rare_sample())) - emitted)
        numbers = {text: number for number, text in vocabulary.added.items()}
        stops = [numbers[text] for text in chat.terminators if numbers.get(text) in emitted]
        spelt = None if chat.terminators[0] in numbers else chat.terminators[0]
    if not stops or has_text:
        stops.append(vocabulary.eos)
    return {
        "stop_token_ids": [number for number in dict.fromkeys(stops) if number is not None],
        "chat_token_ids": sorted(emitted | set(encoder.tokenizer.convert_tokens_to_ids(list(encoder.own_tokens)))),
        "spelt_terminator": spelt,
    }
