"""A backend on a tiny model, and the answer that plain transformers and peft give for the same rows."""

import numpy as np
import torch

from ftpipe.backends.model_job import Job
from ftpipe.backends.settings import EngineSettings
from ftpipe.backends.torch.backend import TorchBackend
from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.methods.settings import MethodSettings
from ftpipe.training.settings import TrainSettings
from tests.planning import sft_plan

ARCHITECTURES = {
    "llama": {},
    "qwen3": {"head_dim": 8},
    "mistral": {"sliding_window": 12},
    "gemma2": {"head_dim": 8, "sliding_window": 12, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": {"head_dim": 8, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.5},
    "phi": {},
}


def load(
    folder,
    method=None,
    device=("cpu", "fp32"),
    train=None,
    foreign=False,
    longest=200,
    stops=(2,),
    trains=True,
    engine="single",
    offload="none",
    ranks=None,
    images=None,
    **settings,
):
    job = Job(
        model_name=str(folder),
        model_folder=folder,
        trust_remote_code=False,
        tokenizer_folder=folder,
        stop_token_ids=list(stops),
        chat_token_ids=[1, 2],
        template_is_foreign=foreign,
        longest=longest,
        sample_tokens=np.random.default_rng(1).integers(3, 300, 100),
        method=MethodSettings(**(method or {})),
        training=TrainSettings(**(train or {})) if trains else None,
        device=Device(*device),
        settings=DeviceSettings(**{"threads": 1, **settings}),
        seed=0,
        engine=EngineSettings(engine, offload=offload),
        **(images or {}),
    )
    backend = TorchBackend(job, ranks)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in backend.parameters.items():
        if "lora_B" in name or "trainable_tokens" in name:
            parameter.data.add_((torch.randn(parameter.shape, generator=generator) * 0.05).to(parameter.device))
    return backend


def check(backend):
    refused, wanted = backend.check_fast_paths(), backend.execution.fast_paths
    if refused:
        backend.execution = backend.fit_execution(tuple(path for path in wanted if path not in refused))
    return refused


def sequences():
    """Nested shared prefixes with labels inside them, a duplicate, a row that ends inside another, and a loner."""
    random = np.random.default_rng(0)
    system, turn, loner = (random.integers(1, 300, size) for size in (21, 17, 90))
    rows = [np.concatenate([system, turn, random.integers(1, 300, size)]) for size in (5, 70)]
    rows += [np.concatenate([system, random.integers(1, 300, 30)]), rows[0], rows[1][:30], loner]
    return [(row, (np.arange(len(row)) + number) % 7 > 1) for number, row in enumerate(rows)]


def gradients_of(backend, rows):
    backend.compute_gradients(sft_plan(rows, backend.execution), 0, lambda tokens: None)
    gradients = {name: _gradient(each) for name, each in backend.parameters.items()}
    return backend.apply_gradients(0.0)[0], gradients


def plain_answer(backend, folder, rows, **options):
    """A separately loaded model with the same weights, one row at a time, through transformers' own loss."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    device = backend.model.device
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **options).to(device)
    if any("lora" in name for name in backend.parameters):
        adapter = folder.parent / f"{folder.name}-adapter"
        backend.save_adapter(adapter)
        model = PeftModel.from_pretrained(model, adapter, is_trainable=True)
    model.train()
    total, loss = sum(int(labelled[1:].sum()) for _, labelled in rows), 0.0
    for ids, labelled in rows:
        inputs, labels = (torch.tensor(each, device=device)[None] for each in (ids, np.where(labelled, ids, -100)))
        share = model(input_ids=inputs, labels=labels).loss * int(labelled[1:].sum()) / total
        share.backward()
        loss += share.item()
    names = {
        name.removeprefix("base_model.model.").replace(".default", ""): each for name, each in model.named_parameters()
    }
    return loss, {name: _gradient(each) for name, each in names.items() if each.requires_grad}


def assert_same(actual, expected, tolerance=1e-4):
    assert abs(actual[0] - expected[0]) <= tolerance / 5 * expected[0]
    assert actual[1].keys() == expected[1].keys()
    typical = torch.stack([each.norm() for each in expected[1].values()]).mean()
    assert typical > 1e-4
    for name, gradient in expected[1].items():
        assert (actual[1][name] - gradient).norm() <= tolerance * max(gradient.norm(), typical / 10), name


def _gradient(parameter):
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
