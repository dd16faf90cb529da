"""What a real run's steps were given and what they computed, and the same step in one of TRL's trainers."""

from dataclasses import dataclass, field

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from ftpipe.backends.torch.backend import TorchBackend
from ftpipe.objective_runtime import ModelPolicy

# One step changes the model enough to tell it from the reference. The second is the one that is compared.
TWO_STEPS = "train.max_steps=2", "train.shuffle=false", "data.eval_rows=0", "until=train", "train.schedule=constant"
# Ways to cut a step, none of which may change its gradient.
CUTS = [(), ("device.max_tokens=24",), ("device.fast_paths=false",), ("device.static_shapes=true",)]


@dataclass
class Watched:
    """Each list has an item for each step."""

    plans: list = field(default_factory=list)
    weights: list = field(default_factory=list)
    gradients: list = field(default_factory=list)
    # Pairs of the prompts and their completions.
    samples: list = field(default_factory=list)


def watch(monkeypatch):
    seen, compute, sample = Watched(), TorchBackend.compute_gradients, ModelPolicy.sample

    def computing(self, plan, *rest):
        compute(self, plan, *rest)
        seen.plans.append(plan)
        seen.weights.append({name: each.detach().clone() for name, each in self.parameters.items()})
        seen.gradients.append({name: each.grad.clone() for name, each in self.parameters.items()})

    def sampling(self, prompts, how):
        completions = sample(self, prompts, how)
        if self.step:
            seen.samples.append(([each.ids.tolist() for each in prompts], completions))
        return completions

    monkeypatch.setattr(TorchBackend, "compute_gradients", computing)
    monkeypatch.setattr(ModelPolicy, "sample", sampling)
    return seen


def trl_parts(folder, method):
    """Return the arguments that every trainer of TRL takes, and those of its config."""
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    parts = {
        "model": AutoModelForCausalLM.from_pretrained(folder),
        "peft_config": adapter if method == "lora" else None,
    }
    return parts, {
        "output_dir": "trl",
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": [],
    }


def trainable(model):
    named = (
        (name.removeprefix("base_model.model.").replace(".default", ""), p) for name, p in model.named_parameters()
    )
    return {name: each for name, each in named if each.requires_grad}


def put_weights(model, weights):
    with torch.no_grad():
        for name, each in trainable(model).items():
            each.copy_(weights[name])
    model.train()


def assert_same_step(run, seen, loss, model):
    loss.backward()
    assert run.losses[-1] == pytest.approx(loss.item(), rel=1e-3, abs=2e-6)
    ours, theirs = seen.gradients[-1], {name: each.grad for name, each in trainable(model).items()}
    typical = torch.stack([each.norm() for each in theirs.values()]).mean()
    assert ours.keys() == theirs.keys() and typical > 1e-5
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() <= 5e-4 * max(gradient.norm(), typical / 10), name
