"""The MLX backend on a tiny model, and the answers that plain transformers and peft give for the same rows."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from ftpipe.backends.model_job import Job
from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.inference.loader import open_backend
from ftpipe.methods.settings import MethodSettings
from ftpipe.training.settings import TrainSettings
from tests.planning import sft_plan


def load(folder, method=None, precision="fp32", kind="mlx", train=None, job=None, **settings):
    fields = {
        "model_name": str(folder),
        "model_folder": folder,
        "trust_remote_code": False,
        "tokenizer_folder": folder,
        "stop_token_ids": [2],
        "chat_token_ids": [1, 2],
        "template_is_foreign": False,
        "longest": 40,
        "sample_tokens": np.random.default_rng(1).integers(3, 300, 100),
        "method": MethodSettings(**(method or {})),
        "training": TrainSettings(**(train or {})),
        "device": Device(kind, precision),
        "settings": DeviceSettings(**{"threads": 1, **settings}),
        "seed": 0,
    }
    return open_backend(Job(**{**fields, **(job or {})}))


def rows(*tokens):
    """Of unequal lengths, with gaps in their labels, and with the padding token, chat tokens and `tokens` in them."""
    random = np.random.default_rng(0)
    made = [np.concatenate([[5, 1, 0, 2, *tokens], random.integers(3, 300, size), [*tokens, 2]]) for size in (28, 9)]
    return [(row, (np.arange(len(row)) + number) % 7 > 1) for number, row in enumerate(made)]


def step(backend, sequences, lr=0.0, seed=0, loss_scale=1.0):
    backend.compute_gradients(sft_plan(sequences, backend.execution), seed, lambda tokens: None, loss_scale)
    return backend.apply_gradients(lr)[:2]


def saved(backend, folder):
    """A checkpoint's tensors."""
    folder.mkdir(exist_ok=True)
    backend.save(folder)
    files = folder / "weights.safetensors", folder / "optimizer.safetensors"
    return {name: each.clone() for file in files for name, each in load_file(file).items()}


def disturb(backend, folder):
    """Move every trainable weight, so that no gradient is zero and an adapter that is ignored shows."""
    saved(backend, folder)
    generator = torch.Generator().manual_seed(0)
    weights = sorted(load_file(folder / "weights.safetensors").items())
    moved = {name: each + 0.05 * torch.randn(each.shape, generator=generator) for name, each in weights}
    save_file(moved, folder / "weights.safetensors")
    backend.restore(folder)


def answer(backend, sequences, seed=0):
    """The loss and gradients."""
    plan = sft_plan(sequences, backend.execution)
    backend.compute_gradients(plan, seed, lambda tokens: None)
    gradients = {name: as_torch(each) for name, each in backend._gradients.items()}
    return backend.apply_gradients(0.0)[0], gradients


def logits(backend, ids):
    import mlx.core as mx

    return as_torch(backend.model.whole(mx.array(ids)[None]))


def as_torch(array):
    import mlx.core as mx

    return torch.from_numpy(np.array(array.astype(mx.float32)))


def plain_model(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def with_adapter(model, backend, folder):
    from peft import PeftModel

    backend.save_adapter(folder)
    return PeftModel.from_pretrained(model, folder, is_trainable=True)


def plain_answer(model, sequences):
    total, loss = sum(int(labelled[1:].sum()) for _, labelled in sequences), 0.0
    for ids, labelled in sequences:
        inputs, labels = (torch.tensor(each)[None] for each in (ids, np.where(labelled, ids, -100)))
        share = model(input_ids=inputs, labels=labels).loss * int(labelled[1:].sum()) / total
        share.backward()
        loss += share.item()
    return loss, {
        name.removeprefix("base_model.model.").replace(".default", ""): each.grad
        for name, each in model.named_parameters()
        if each.grad is not None
    }


def edit_config(folder, *, without=(), **changes):
    config = {**json.loads((folder / "config.json").read_text()), **changes}
    (folder / "config.json").write_text(json.dumps({key: each for key, each in config.items() if key not in without}))
    return folder
