from dataclasses import replace

import torch
from transformers import AutoTokenizer

from ftpipe.data.prompt_format import PromptFormat
from ftpipe.exporters.format import ExportInputs
from ftpipe.exporters.settings import ExportSettings
from ftpipe.models.files import ModelFiles
from ftpipe.pipeline.atomic_files import read_json
from ftpipe.pipeline.cache_store import Store
from tests.plain import mean_loss, plain_rows
from tests.support import Recorder, chat_rows

HELD_OUT = chat_rows(46)[40:]
BOTH = "export.formats=[adapter,merged]"


@torch.no_grad()
def loss_of(model, folder):
    return mean_loss(model.eval(), plain_rows(AutoTokenizer.from_pretrained(folder), HELD_OUT)).item()


def loaded(loader, folder, **options):
    """A model whose files hold just the weights that its config calls for."""
    model, report = loader.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def as_trained(base, weights_file, adapter_folder=None):
    files = ModelFiles(
        str(base), None, base, read_json(base / "config.json"), "", Store(base.parent / "cache", Recorder())
    )
    # Its folder for the tokenizer is copied whole, so the base's own will not do.
    tokenizer = weights_file.parent / "tokenizer"
    AutoTokenizer.from_pretrained(base).save_pretrained(tokenizer)
    prompt_format = PromptFormat(tokenizer_folder=tokenizer, stop_token_ids=[2], chat_token_ids=[1, 2], is_chat=True)
    weights = {"precision": "fp32", "weights_file": weights_file, "adapter_folder": adapter_folder}
    return ExportInputs(base=files, prompt_format=prompt_format, settings=ExportSettings(), **weights)


def with_format(trained, **changes):
    return replace(trained, prompt_format=replace(trained.prompt_format, **changes))
