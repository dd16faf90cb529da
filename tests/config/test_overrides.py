import os
import subprocess
import sys

import pytest

from ftpipe.pipeline.setting_declarations import spec_of, value_of
from tests.support import ROOT


def test_defaults(config):
    found = config("data.path=mine.jsonl")
    assert found.model.name == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert (found.method.name, found.method.rank, found.method.alpha, found.method.dropout) == ("lora", 16, 32, 0)
    assert (found.device.kind, found.train.epochs, found.train.lr) == ("auto", None, None)
    assert (found.export.formats, found.cache, found.data_cache) == (["adapter"], ".ftpipe", ".ftpipe")


def test_defaults_that_follow_other_settings(config):
    full = config("method=full", "train.schedule=constant")
    assert (full.export.formats, full.train.warmup_ratio) == (["merged"], 0)
    os.environ["FTPIPE_CACHE"] = "elsewhere"
    assert (config().cache, config().data_cache, config("cache=mine").cache) == ("elsewhere", "elsewhere", "mine")


@pytest.mark.parametrize("prefix", ["", "+", "++"])
@pytest.mark.parametrize(
    ("typed", "nearest"),
    [
        ("train.max_step", "train.max_steps"),
        ("trian.lr", "train.lr"),
        ("lr", "train.lr"),
        ("train.max_length", "data.max_length"),
        ("recipie", "recipe"),
        ("metod", "method"),
        ("train.learning_rate", "train.lr"),
        ("train.lerning_rate", "train.lr"),
        ("method.r", "method.rank"),
        ("train.num_train_epochs", "train.epochs"),
    ],
)
def test_an_unknown_key_is_refused_with_the_nearest(refusal, prefix, typed, nearest):
    assert (
        refusal(f"{prefix}{typed}=1") == f"There is no setting {typed} (on the command line). Did you mean {nearest}?"
    )


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("train.lr=fast", "must be a number"),
        ("train.lr=nan", "must be a number"),
        ("train.lr=0", "must be above 0"),
        ("train.batch_size=2.5", "must be a whole number"),
        ("train.batch_size=true", "must be a whole number"),
        ("train.batch_size=null", "must be a whole number"),
        ("train.shuffle=1", "must be true or false"),
        ("train.schedule=cosin", "Did you mean cosine?"),
        ("train.eval_every=0", "above 0"),
        ("method.dropout=1", "at least 0 and below 1"),
        ("seed=-1", "at least 0"),
        ("export.formats=[]", "empty list"),
        ("export.formats=[onnx]", "adapter, merged, gguf or ollama"),
        ("train=3", "is a section"),
        ("method=lroa", "Did you mean lora?"),
        ("model=Qwen/Qwen2.5-0.5B", "use model.name="),
        ("data=mine.jsonl", "use data.path="),
        ("model.name=", "model.name is empty"),
        ("mine.jsonl", "settings are written key=value"),
        ("train.lr=1e-4,2e-4", "Add -m"),
        ("hydra.run.dir=x", "use output=DIR"),
        ("train.min_lr=1 train.lr=0.1", "is above train.lr"),
        ("train.epochs=2 train.max_steps=5", "both set on the command line"),
        ("method=full method.rank=8", "method.rank (on the command line) has no effect with method=full"),
        ("method.rank=8 method=full", "has no effect with method=full"),
        ("method.double_quant=false", "use method=qlora"),
        ("method=full export.formats=[adapter]", "trains none"),
        ("method=full export.formats=adapter", "trains none"),
        ("device=cpu device.cards=[0]", "has no effect with device=cpu"),
        ("device.cards=[0,1]", "several devices"),
        ("train.decay_ratio=0.5", "use train.schedule=wsd"),
        ("data.eval_rows=0 train.eval_every=5", "has no effect with data.eval_rows=0"),
        ("data.streaming=true", "needs train.max_steps"),
        ("data.shuffle_buffer=5", "use data.streaming=true"),
        ("data.streaming=true data.shuffle_buffer=5 train.shuffle=false", "use train.shuffle=true"),
        ("data.encoding=klingon", "is unknown"),
        ("data.encoding=base64", "is unknown"),
        ("data.template_date=tomorrow", "must be a date"),
        ("data.columns.completion=b", "Did you mean answer?"),
        ("data.columns.prompt=a", "not a whole row"),
        ("data.path=[{path:a.jsonl,wieght:2}]", "Did you mean weight?"),
        ("data.path=[{path:a.jsonl,weight:0}]", "above 0"),
        ("data.path=[{weight:1}]", "has no path"),
        ("data.eval_path=[{path:a.jsonl,weight:1}]", "no effect in data.eval_path"),
        ("data.path=[año.jsonl,b=2.jsonl]", "data.path=['año 1.jsonl','b=2.jsonl']"),
        ("data.system=${nothing}", "Cannot fill in data.system"),
        ("data.system=a${", "Cannot"),
        ("vars.name=Ada", "no setting uses it"),
        ("data.system=${vars.name}", "Add vars.name=..."),
    ],
)
def test_bad_settings_are_refused(refusal, lines, message):
    assert message in refusal(*lines.split())


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("data.path", "my data/año 1.jsonl"),
        ("data.path", "runs/lr=3/x.jsonl"),
        ("data.path", "Ada's notes (final), v2.csv"),
        ("data.path", "parts/[0-4]*.jsonl"),
        ("data.path", "2024"),
        ("data.path", "~/数据.jsonl"),
        ("data.path", r"C:\data\new.jsonl"),
        ("data.split", "train[10%:20%]"),
        ("data.system", 'Be brief,  kind, and say "hi": {always}.'),
        ("data.system", "Line one\nline two"),
        ("data.system", "[brief]"),
        ("data.system", "true"),
        ("model.revision", "007"),
        ("model.revision", "1234e56"),
        ("output", "out,1"),
    ],
)
def test_text_arrives_as_typed(config, key, text):
    assert value_of(config(f"{key}={text}"), key) == text


def test_lists_and_mappings(config):
    assert config("data.path=['año 1.jsonl','b=2.jsonl']").data.path == ["año 1.jsonl", "b=2.jsonl"]
    assert config("method.targets=q_proj").method.targets == ["q_proj"]
    assert config("data.columns={prompt:a,answer:b}").data.columns == {"prompt": "a", "answer": "b"}
    columns = config("data.columns.prompt={title}: {body}", "data.columns.answer={reply}").data.columns
    assert columns == {"prompt": "{title}: {body}", "answer": "{reply}"}


def test_equal_settings_give_equal_specs(config):
    first = config("method.alpha=8", "train.max_steps=1e2", "train.lr=0.0002", "export.formats=[merged,adapter]")
    second = config("train.lr=2e-4", "method.alpha=8.0", "train.max_steps=100", "export.formats=[adapter,merged]")
    for stage in ("train", "export"):
        assert repr(spec_of(first, stage)) == repr(spec_of(second, stage))


@pytest.mark.shows("vars")
def test_vars_fill_in_settings_and_keep_their_spelling(config):
    found = config(
        "vars.v=3.10",
        "vars.lr=1e-4",
        "vars.n=7",
        "data.system=Python ${vars.v}",
        "train.lr=${vars.lr}",
        "train.batch_size=${vars.n}",
        "output=${vars.n}",
    )
    assert (found.data.system, found.train.lr, found.train.batch_size, found.output) == ("Python 3.10", 1e-4, 7, "7")


def test_the_command_line_may_interpolate_anything(config):
    os.environ["SCRATCH"] = "/scratch"
    assert config("output=${oc.env:SCRATCH}/r${method.rank}").output == "/scratch/r16"
    assert config(r"data.system=costs \${5}").data.system == "costs ${5}"


def test_composing_imports_nothing_heavy():
    script = (
        "import sys; from ftpipe.config.compose import compose, HydraApp; compose(HydraApp(), ['+recipe=llama_qlora']);"
        "print(sorted({'torch', 'transformers', 'datasets', 'pyarrow', 'huggingface_hub'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "[]\n"


@pytest.mark.parametrize("key", ["wandb_entity", "train.strict", "local_rank", "model.type", "tf64", "data.shards"])
def test_a_key_that_is_near_none_gets_no_suggestion(refusal, key):
    assert "Did you mean" not in refusal(f"{key}=1")


def test_all_faults_of_a_recipe_are_told_at_once(refusal, write):
    said = refusal(
        "+recipe=" + write("a.yaml", "lora_r: 8\noutput: x\ntrain: {lrr: 1, epochs: many}\nhydra: {mode: a}")
    )
    assert said.startswith("There are 5 faults") and len(said.splitlines()) == 6
    assert all(each in said for each in ("method.rank", "output=x", "train.lr?", "must be a number", "hydra.mode"))
    assert "2 faults" in refusal("+recipe=" + write("b.yaml", "train: {lr: fast, batch_size: 0}"))
