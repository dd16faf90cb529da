"""A byte-level tokenizer for any chat template, and ways to look at what the encoder makes of a row."""

import json
import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from ftpipe.data.rows.column_roles import Shape
from ftpipe.data.rows.message_formats import read_messages
from ftpipe.data.rows.unused_fields import Leftovers
from ftpipe.data.settings import DataSettings
from ftpipe.data.sources.data_paths import RawRow
from ftpipe.data.tokenizer import CHATML
from ftpipe.data.tokens.encoder import Encoder

TRL_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
# What stands for a token in a template's source.
_TOKENS = re.compile(r"<[|｜][\w▁:.]+[|｜]?>|<\w+\|>|</?think>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "Looks up the sky.", "parameters": _CITY}}
]


def trl_template(name):
    return (TRL_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(template=CHATML, *, merges=(), adds_bos=False, rstrip=()):
    """One token for each byte, each merge and each of the template's tags. EOS is also the padding."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in merges)]
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    tags = dict.fromkeys(["<s>", "</s>", *_TOKENS.findall(template or "")])
    backend.add_tokens([AddedToken(t, special="think" not in t, normalized=False, rstrip=t in rstrip) for t in tags])
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    if adds_bos:
        first = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=first)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def save_model(folder, template=CHATML, *, positions=4096, **options):
    """All that the data stages need of a model: its tokenizer and config."""
    tokenizer_for(template, **options).save_pretrained(folder)
    if template is None:
        Path(folder, "chat_template.jinja").unlink(missing_ok=True)
    Path(folder, "config.json").write_text(json.dumps({"model_type": "llama", "max_position_embeddings": positions}))


def encoder_for(template=CHATML, *, max_length=20_000, tokenizer=None, **settings):
    return Encoder(tokenizer or tokenizer_for(template), DataSettings(max_length=max_length, **settings), max_length)


def system(text):
    return {"role": "system", "content": text}


def tool(text, **more):
    return {"role": "tool", "content": text, **more}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(name, arguments, **more):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **more}


def in_dialect(encoder, messages):
    """Messages in the form that the encoder's template takes."""
    return encoder.chat.dialect.as_dicts(read_messages(messages, Leftovers())[0])


def encode(encoder, messages, tools=None):
    row = json.dumps({"messages": messages, "tools": tools}).encode()
    return encoder.encode(RawRow(row, Shape({"messages": "messages"}, detected=True)))


def encode_text(encoder, text):
    return encoder.encode(RawRow(json.dumps({"text": text}).encode(), Shape({"text": "text"}, detected=True)))


def texts(encoder, outcome):
    """Each sequence in full."""
    assert outcome.problem is None
    return [encoder.tokenizer.decode(each.ids.tolist()) for row in outcome.rows for each in row]


def trained(encoder, outcome):
    """Each run of labelled tokens."""
    assert outcome.problem is None
    sequences = [zip(each.ids.tolist(), each.loss_mask, strict=True) for row in outcome.rows for each in row]
    return [
        encoder.tokenizer.decode([number for number, _ in run])
        for sequence in sequences
        for labelled, run in groupby(sequence, key=lambda pair: pair[1])
        if labelled
    ]
