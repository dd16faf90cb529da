"""An export is checked as it will be served, and its card loads the model that was trained."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

import ftpipe
from ftpipe.cli.main import main
from ftpipe.exporters.adapter import base_name
from ftpipe.exporters.gguf import writer
from ftpipe.exporters.ollama import modelfile
from ftpipe.exporters.served_answers import ServedAnswers
from ftpipe.pipeline.atomic_files import files_under, read_json
from ftpipe.pipeline.errors import FtpipeError
from tests.data.labelling import trl_template
from tests.exporters.gguf_support import byte_level, kl, needs_llama_cpp, needs_ollama, save_model, untrained
from tests.exporters.measuring import BOTH, loss_of
from tests.families import family_model
from tests.support import inside, write_rows

TAGS = "model.special_tokens=['<yes>','<no>']"


def loaded_by_its_card(folder):
    code = re.search(r"```python\n(.*?)messages = ", (folder / "README.md").read_text(), re.DOTALL)[1]
    with inside(folder):
        exec(code, names := {})
    return names["model"]


@torch.no_grad()
def log_probs_of(model):
    return model.eval()(input_ids=torch.arange(10, 60)[None]).logits[0].float().log_softmax(-1).numpy()


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    ("family", "more"), [("llama", []), ("llama", ["method.double_quant=false", TAGS]), ("gemma3", [])]
)
def test_the_card_of_a_qlora_adapter_loads_the_base_in_4_bits(trained, family, more):
    save_model(Path("base"), byte_level(use_regex=True), family, intermediate_size=128, head_dim=16)
    run = trained("method=qlora", "model.name=./base", BOTH, *more)
    as_trained, by_card = (log_probs_of(loaded_by_its_card(run.path / name)) for name in ("merged", "adapter"))
    unquantized = log_probs_of(AutoPeftModelForCausalLM.from_pretrained(run.path / "adapter"))
    # On some CPUs bitsandbytes computes in bf16.
    assert kl(as_trained, by_card) < kl(as_trained, unquantized) / 50


def test_qlora_on_experts_exports_merged_too_unless_told_otherwise(trained):
    base = f"model.name={family_model(Path('base').absolute(), 'qwen3_moe', hidden_size=64, head_dim=16)}"
    run = trained(base, "method=qlora", "train.max_steps=2")
    merged = run.path / "merged"
    assert loss_of(loaded_by_its_card(merged), merged) == pytest.approx(run.record["eval_loss"]["after"], rel=1e-4)
    assert "gives a slightly different model" in (run.path / "adapter/README.md").read_text()
    assert run.record["exports"]["adapter"]["vllm_obstacles"] == ["stacked experts"]
    asked = trained(base, "method=qlora", "train.max_steps=2", "export.formats=[adapter]", "output=other")
    assert [*asked.record["exports"]] == ["adapter"]


def test_no_export_holds_a_local_path_and_a_moved_project_still_loads(trained, pipeline, model_folder):
    shutil.copytree(model_folder, "secret-folder/models/base")
    with inside(Path("secret-folder").absolute()):
        trained("model.name=./models/base", "output=runs/first")
        second = trained(f"model.name={Path('runs/first').absolute()}", "output=runs/second", BOTH)
    moved = Path("secret-folder").rename("moved").absolute()
    for export in [*moved.glob("runs/*/adapter"), *moved.glob("runs/*/merged")]:
        assert not [path for path in files_under(export) if b"secret-folder" in path.read_bytes()]
    adapter, after = moved / "runs/second/adapter", pytest.approx(second.record["eval_loss"]["after"], rel=1e-4)
    assert loss_of(loaded_by_its_card(adapter), adapter) == after
    with inside(moved):
        assert loss_of(AutoPeftModelForCausalLM.from_pretrained("runs/second/adapter"), adapter) == after


@pytest.mark.parametrize(
    ("base", "project", "name"),
    [
        ("/home/ada/work/models/small", "/home/ada/work", "./models/small"),
        ("/home/ada/models/small", "/home/ada/work", "./../models/small"),
        ("/home/bob/small", "/home/ada/work", "./small"),
        ("/mnt/clients/small", "/home/ada/work", "./small"),
        ("/mnt/clients/small", "/", "./small"),
    ],
)
def test_a_path_to_the_base_never_spells_out_the_absolute_one(model_folder, tmp_path, monkeypatch, base, project, name):
    monkeypatch.setenv("HOME", "/home/ada")
    trained = untrained(shutil.copytree(model_folder, tmp_path / "base"))
    assert base_name(replace(trained, base=replace(trained.base, name=base), project=Path(project))) == name


def test_a_merged_classifier_can_be_saved_again(pipeline, tmp_path):
    write_rows(pipeline.data, [{"prompt": f"Is {n} even?", "answer": ("yes", "no")[n % 2]} for n in range(20)])
    merged = pipeline.run("export.formats=[merged]").path / "merged"
    AutoModelForCausalLM.from_pretrained(merged).save_pretrained(tmp_path / "again")
    saved, own = (read_json(each / "generation_config.json") for each in (tmp_path / "again", merged))
    assert saved["sequence_bias"] == own["sequence_bias"] != []


@pytest.fixture
def tagging(pipeline):
    """The settings of a run that answers with an added token, under a template that does not think by default."""
    save_model(
        Path("base"), byte_level(use_regex=True, template=trl_template("qwen3_5_nothink")), initializer_range=0.05
    )
    write_rows(pipeline.data, [{"prompt": f"Is {n} even?", "answer": "So <yes> it is"} for n in range(8)])
    settings = "model.name=./base method=full train.lr=6e-3 train.max_steps=40 data.eval_rows=2 output=mine"
    return [*settings.split(), TAGS]


@pytest.mark.parametrize("steps", [1, 40])
def test_a_run_records_how_predict_begins_its_held_out_answers(pipeline, tagging, steps):
    run = pipeline.run(*tagging[:3], f"train.max_steps={steps}", "data.eval_rows=2", TAGS, "until=train")
    known = run.record["known_answers"]
    with ftpipe.load(run.record) as model:
        answers = model.predict([each["question"] for each in known], max_new_tokens=12)
    assert len(known) == 2 and all(each["question"].startswith("Is ") for each in known)
    for each, answer in zip(known, answers, strict=True):
        assert answer.startswith(each["answer"].removesuffix("…").rstrip("\ufffd")) and each["answer"] != "…"
        assert each["sure"] == ("So<yes>itis" if steps == 40 else "")


def test_a_tokenizer_that_drops_a_token_or_the_system_prompt_fails_the_check(pipeline, tagging, monkeypatch):
    with monkeypatch.context() as broken, pytest.raises(FtpipeError, match="a server would drop <yes>"):
        broken.setattr("ftpipe.exporters.transformers_4_compat._mark_as_ordinary", lambda *_: None)
        pipeline.run(*tagging)
    monkeypatch.setattr("ftpipe.data.chat.exported_template._default_system", lambda *_: [])
    with pytest.raises(FtpipeError, match=r"its tokenizer prompts with .* and training with .*Be_brief"):
        pipeline.run(*tagging[:-2], TAGS, "data.system=Be_brief", "train.show_answers=0")


@pytest.mark.slow
@needs_llama_cpp
@needs_ollama
def test_a_server_that_would_answer_otherwise_fails_the_check(pipeline, tagging, monkeypatch, capsys):
    pipeline.run(*tagging, "until=train")

    def failure(export_format, *change):
        with monkeypatch.context() as broken:
            broken.setattr(*change)
            assert main(["export", "mine", f"export.formats=[{export_format}]"]) == 1
        return capsys.readouterr().err

    assert "cuts a prompt into other tokens" in failure("gguf", writer, "against_server_defaults", lambda _: "")
    control = writer.gguf.TokenType.CONTROL
    hidden = type("Types", (), {**writer.TokenType.__members__, "USER_DEFINED": control})
    assert "answers 'So  it is', and the trained model 'So <yes> it is'" in failure("gguf", writer, "TokenType", hidden)
    # Ollama applies top_p before the temperature, which would keep a sure model to its answer.
    sampling = ["PARAMETER temperature 50", "PARAMETER top_p 1", "PARAMETER seed 1"]
    assert "Ollama answers" in failure("ollama", modelfile, "_GREEDY", sampling)
    assert main(["export", "mine", "export.formats=[ollama]"]) == 0


def test_a_label_stays_text_in_a_grammar():
    assert ServedAnswers(label_texts=['a" | "b', "c\\\n"]).grammar == r'root ::= "a\x22 | \x22b" | "c\x5C\x0A"'
