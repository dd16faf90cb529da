"""Opening what a user names to answer with: a run, or a model from the Hub or a folder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ftpipe.commands.reopen import guarded, refuse_idle, using
from ftpipe.commands.usable import Usable
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.overrides import literal
from ftpipe.data.tokenizer import load_tokenizer
from ftpipe.data.tokens.setup import open_encoder, special_tokens
from ftpipe.models.hub import is_hub_id
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.files import read_json, user_path
from ftpipe.pipeline.keys import Task
from ftpipe.pipeline.store import Work
from ftpipe.reports.console import Display
from ftpipe.runs.context import Context
from ftpipe.runs.saved import SavedRun
from ftpipe.stages.precision import explain_precision
from ftpipe.stages.preflight import check_machine, check_model
from ftpipe.training.token_info import ProbeRow, TokenInfo

_OF_A_PLAIN_MODEL = ("model.revision", "model.chat_template", "method")
_PROBE_TEXT = "A river runs past the old stone bridge, and 12 boats wait there until the morning comes. " * 3


@contextmanager
def opened(
    name: str, overrides: Sequence[str], also_open: Sequence[str], *, is_guarded: bool = True
) -> Iterator[Usable]:
    if _means_a_run(name):
        with using(name, overrides, also_open, is_guarded=is_guarded) as run:
            yield run
        return
    refuse_idle(overrides, [*also_open, *_OF_A_PLAIN_MODEL], "a model")
    config = compose(HydraApp(), [f"model.name={literal(name)}", *overrides]).config
    with guarded(config, Path.cwd()):
        context = Context(config, Display(config.log_level))
        check_machine(context)
        check_model(context)
        explain_precision(context)
        model = Usable(name, context, _tokens_of(context), None, {})
    with guarded(config, Path.cwd()) if is_guarded else nullcontext():
        yield model


def _means_a_run(name: str) -> bool:
    path = user_path(name)
    if SavedRun.as_model(name) or (not path.exists() and SavedRun.exists(name)):
        return True
    # What is neither gets the message that suggests a run's name.
    return not (path / "config.json").is_file() and (path.exists() or not is_hub_id(name))


def _tokens_of(context: Context) -> TokenInfo:
    """Return what a run would have learnt from its rows. A model without a chat template continues text."""
    model, data = context.config.model, context.config.data

    def build(work: Work) -> dict[str, Any]:
        is_chat = bool(
            context.data.chat_template or load_tokenizer(context.model, model.trust_remote_code).chat_template
        )
        encoder, _ = open_encoder(context.model, model, context.data.chat_template, data, context.max_length, is_chat)
        encoder.tokenizer.save_pretrained(work.folder / "tokenizer")
        tokens = special_tokens(encoder, lambda rare: rare, has_conversations=is_chat, has_text=True)
        own = (read_json(context.model.tokenizer_folder / "generation_config.json") or {}).get("eos_token_id")
        stops = [*tokens["stop_token_ids"], *(own if isinstance(own, list) else [own] * isinstance(own, int))]
        probe = encoder.vocabulary.encode(_PROBE_TEXT).ids
        return {
            "stops": list(dict.fromkeys(stops)),
            "chat": tokens["chat_token_ids"],
            "is_chat": is_chat,
            "probe": probe,
        }

    template = context.data.chat_template and digest_of(context.data.chat_template)
    inputs = {"the tokenizer": context.model.tokenizer_digest, "the chat template": template}
    spec = {"data.template_args": data.template_args, "data.system": data.system}
    entry = context.store.get_or_build(Task("tokenizer", 1, spec, inputs), build)
    found, probe = entry.result, [ProbeRow(entry.result["probe"], [0])]
    folder = entry.folder / "tokenizer"
    return TokenInfo(
        folder, found["stops"], found["chat"], False, found["is_chat"], data.system, context.max_length, probe
    )
