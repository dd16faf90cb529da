"""From a file to training steps, through the whole pipeline."""

import pytest

from ftpipe import InputError
from tests.support import chat_rows, write_rows


@pytest.mark.parametrize(
    "name",
    ["gsm8k_train.jsonl", "gsm8k_test.jsonl", "alpaca_en_demo.json", "glaive_toolcall_en_demo.json", "c4_demo.jsonl"],
)
def test_real_data_trains_with_only_its_path(pipeline, shared_data, name):
    run = pipeline.run(f"data.path={shared_data / name}", "train.max_steps=1", "data.eval_rows=1", "until=train")
    # A random model's loss is near the logarithm of its 384 tokens.
    assert run.losses == [pytest.approx(6.1, abs=0.4)]


def test_real_preference_data_is_refused(pipeline, shared_data):
    with pytest.raises(InputError, match="holds preference pairs"):
        pipeline.run(f"data.path={shared_data / 'dpo_en_demo.json'}")


def test_a_spreadsheets_csv_and_a_stream_train_as_the_clean_file_does(pipeline):
    lines = ["Our answers;", "Question; Answer", *(f"{row['question']}; {row['answer']}" for row in chat_rows(40))]
    (pipeline.folder / "saved.csv").write_bytes("\r\n".join(lines).encode("utf-16"))
    plain = ("train.shuffle=false", "data.eval_rows=0", "until=train")
    clean = pipeline.run(*plain)
    assert len(clean.losses) == 3
    assert pipeline.run(*plain, "data.path=saved.csv").losses == clean.losses
    assert pipeline.run(*plain, "data.streaming=true").losses == clean.losses


def test_rows_with_a_blank_prompt_are_dropped_and_counted(pipeline, capsys):
    write_rows(pipeline.data, [*chat_rows(4), {"question": None, "answer": "A"}, {"question": " ", "answer": "B"}])
    pipeline.run("until=tokenize")
    assert "Dropped 2 of 6 rows: 2 empty" in capsys.readouterr().err
