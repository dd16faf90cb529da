"""Training, checking and merging one model with ftpipe, and holding the result against plain transformers."""

import json
import re
from dataclasses import dataclass, field

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from ftpipe import InputError
from ftpipe.models.loading import auto_class
from ftpipe.pipeline.errors import first_line
from tests.plain import plain_rows
from tests.support import Pipeline, chat_rows, write_rows

RIGHT, REFUSED, NOT_BUILT, WRONG = "right", "refused", "not built", "WRONG"
# Each step then takes all the rows, so the first one's loss is known.
_TRAINED, _HELD_OUT = chat_rows(4), chat_rows(7)[4:]
_SETTINGS = "train.max_steps=2", "train.lr=1e-2", "train.show_answers=1", "export.formats=[adapter,merged]"
_TOLERANCE = 1e-4
# By name, which ftpipe does not go by.
_EXPERT = re.compile(r"(?<!shared_)experts\.|(moe|mlp)\.(in|out)put_linear\.")
_ROUTER = re.compile(r"\.router\.|(moe|mlp|feed_forward|mixer)\.gate\.")


@dataclass
class Verdict:
    result: str
    cause: str = ""
    # None where it has none.
    adapts_experts: bool | None = None
    fast_paths: list[str] = field(default_factory=list)


def judge(model, folder):
    """Run ftpipe on a saved model, in this folder. Whatever is not right or refused is raised."""
    pipeline = Pipeline(folder, model)
    write_rows(pipeline.data, _TRAINED)
    places = (
        f"data.eval_path={write_rows(folder / 'held_out.jsonl', _HELD_OUT)}",
        f"output={folder / 'run'}",
        f"cache={folder / 'cache'}",
    )
    try:
        run = pipeline.run(*_SETTINGS, *places)
    except InputError as error:
        steps = [path for path in folder.rglob("metrics.jsonl") if path.read_text()]
        assert not steps, f"it was refused only after training: {error}"
        assert not _trains_plainly(model), f"it was refused, though plain transformers trains it: {error}"
        return Verdict(REFUSED, first_line(error).replace(f"model.name={model}", "It"))
    checks = {name: each["check"] for name, each in run.record["exports"].items()}
    assert [each["status"] for each in checks.values()] == ["passed"] * 2, json.dumps(checks)

    base, merged, (before, after) = _loaded(model), _loaded(run.path / "merged"), run.record["eval_loss"].values()
    # Some families load the tokenizer with rules of their own.
    trained, held_out = (plain_rows(AutoTokenizer.from_pretrained(model), rows) for rows in (_TRAINED, _HELD_OUT))
    _assert_causal(base)
    _assert_loss("the first step's", run.losses[0], base, trained)
    _assert_loss("the base's", before, base, held_out)
    _assert_loss("the merged model's", after, merged, held_out)
    assert run.losses[1] < run.losses[0], f"its loss rose: {run.losses}"

    weights = dict(merged.named_parameters())
    changed = {name: not torch.equal(each, weights[name]) for name, each in base.named_parameters()}
    routers = [name for name in changed if _ROUTER.search(name) and changed[name]]
    assert not routers, f"a router was trained: {routers[0]}"
    inside = {id(each) for each in _text_part(base).parameters()}
    matrices = [name for name, each in base.named_parameters() if each.dim() > 1 and id(each) in inside]
    experts = [changed[name] for name in matrices if _EXPERT.search(name) and "bias" not in name]

    _assert_loss("the adapter's", after, PeftModel.from_pretrained(base, run.path / "adapter"), held_out)
    ups = load_file(run.path / "adapter/adapter_model.safetensors")
    idle = [name for name, each in ups.items() if "lora_B" in name and not each.any() and not _EXPERT.search(name)]
    told = run.record["training"].get("layers_without_gradient", [])
    untold = [name for name in idle if not any(f".{layer}." in name for layer in told)]
    assert not untold, f"{untold[0]} learned nothing, and the run did not say so"
    note = "Some adapted layers get no gradient from text, and the run says so." if told else ""
    return Verdict(RIGHT, note, any(experts) if experts else None, run.record["training"]["fast_paths"])


def _loaded(folder):
    config = AutoConfig.from_pretrained(folder)
    # SDPA has no soft cap.
    options = {"attn_implementation": "eager"} if getattr(config.get_text_config(), "attn_logit_softcapping", 0) else {}
    model, report = auto_class(config).from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert not report["missing_keys"], f"{folder.name} lacks {min(report['missing_keys'])}"
    return model.eval()


def _trains_plainly(folder):
    try:
        model = _loaded(folder)
        _assert_causal(model)
        model.train()(input_ids=torch.arange(10, 50)[None], use_cache=False).logits.sum().backward()
    except Exception:
        return False
    return True


def _text_part(model):
    return model if model.config.get_text_config() is model.config else model.get_decoder()


@torch.no_grad()
def _assert_causal(model):
    ids = torch.arange(10, 50)[None]
    whole, start = (model(input_ids=each, use_cache=False).logits[0, :20] for each in (ids, ids[:, :20]))
    assert torch.allclose(whole, start, atol=1e-3 * whole.abs().max()), "later tokens change earlier logits"


@torch.no_grad()
def _assert_loss(whose, reported, model, rows):
    """From the logits, since some families' own loss does not shift the labels, or adds other terms."""
    losses = []
    for ids, labels in rows:
        logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, :-1]
        targets = torch.tensor(labels[1:])
        losses.append(torch.nn.functional.cross_entropy(logits, targets, reduction="none")[targets != -100])
    plain = torch.cat(losses).mean().item()
    assert abs(reported - plain) <= _TOLERANCE * plain, f"{whose} loss is {reported:.6f}, and plainly {plain:.6f}"
