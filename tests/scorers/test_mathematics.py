"""Equal mathematics scores 1, and nothing else does."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ftpipe.data.chat.assistant_turns import ChatFormat
from ftpipe.data.chat.reply_parser import ReplyFormat
from ftpipe.data.tokenizer import Vocabulary
from ftpipe.pipeline.errors import InputError
from ftpipe.scorers.settings import EvalSettings
from tests.data.labelling import tokenizer_for, trl_template
from tests.scorers.test_scorers import answered
from tests.support import write_rows


def score(name, answer, reference):
    return EvalSettings(name).build().scores([answered(answer, reference)])[0]


@pytest.mark.parametrize("name", ["number", "math"])
@pytest.mark.parametrize(
    ("answer", "reference", "right"),
    [
        (r"That is \boxed{31,\!000}.", "31000", 1),
        (r"\boxed{\frac14}", "0.25", 1),
        (r"We get \boxed{\frac{-1}{8}}.", "-0.125", 1),
        (r"Take \boxed{3\frac{1}{4}} spoons.", "3.25", 1),
        (r"It has \boxed{12 \text{ cm}} in 2 parts.", "12", 1),
        (r"\boxed{90^\circ}", "90", 1),
        ("#### Step 1\nHalve 30.\nSo 15 are left.", "15", 1),
        ("#### Step 1\nLook.\n#### Step 3\nThere are 8 dogs.", "3", 0),
        ("4 + 5 = 9\n#### 9", "Add them: 4 + 5 = <<4+5=9>>9\n#### 9", 1),
        (r"\boxed{2\sqrt{7}}", "7", 0),
        (r"\boxed{2\sqrt{7}}", "2", 0),
        (r"It is $9\pi$.", "9", 0),
        (r"\boxed{(5, 2)}", "2", 0),
        (r"\boxed{x^2}", "2", 0),
        (r"So $y = 3x$", "3", 0),
    ],
)
def test_a_plain_reference(name, answer, reference, right):
    assert score(name, answer, reference) == right


@pytest.mark.parametrize(
    ("reference", "equal", "other"),
    [
        (r"2\sqrt{7}", r"\sqrt{28}", "7"),
        (r"9\pi", r"\pi \cdot 9", "9"),
        (r"\frac{\pi}{3}", r"\pi/3", "3"),
        ("(1, 2)", "(1,2)", "(5, 2)"),
        ("x^2 + 1", "1 + x^{2}", "1"),
        (r"So the side is $\boxed{\frac{\sqrt{3}}{2}}$.", r"\sqrt{3}/2", "2"),
    ],
)
def test_an_expression_is_for_math_and_number_refuses_it(reference, equal, other):
    assert [score("math", rf"So it is \boxed{{{each}}}.", reference) for each in (equal, other)] == [1, 0]
    assert score("math", reference, reference) == 1
    with pytest.raises(InputError, match="Use math in its place"):
        EvalSettings("number").build().check([answered("", "3").question, answered("", reference).question])


def test_math_works_outside_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(score, "math", r"\boxed{\sqrt{12}}", r"2\sqrt{3}").result() == 1


@pytest.mark.parametrize("name", ["number", "math", "regex"])
@pytest.mark.parametrize(
    ("template", "opening"), [("qwen3", "<think>\n"), ("qwen3_5_think", ""), ("smollm2", "<think>")]
)
def test_a_thought_that_never_ended_is_no_answer(name, template, opening):
    tokenizer = tokenizer_for(trl_template(template))
    markup = ReplyFormat.of(ChatFormat(tokenizer, Vocabulary(tokenizer), "2026-01-01"))
    guess = f"{opening}It could be\n#### 42"
    assert score(name, markup.read(guess, is_cut_off=True), "#### 42") == 0
    assert score(name, markup.read(f"{guess}\n</think>\n\n#### 42"), "#### 42") == 1


def test_a_run_on_expressions_is_refused_under_number_and_trains_under_math(pipeline):
    write_rows(pipeline.data, [{"problem": f"Root of {n * n * 2}?", "answer": rf"{n}\sqrt{{2}}"} for n in range(2, 14)])
    settings = "objective=grpo", "objective.samples=2", "objective.max_new_tokens=4", "train.max_steps=1", "until=train"
    with pytest.raises(InputError, match=r"sqrt.* is none. Use math"):
        pipeline.run(*settings, "objective.rewards=[number]")
    assert pipeline.run(*settings, "objective.rewards=[math]").record["eval_rewards"]["after"]["rewards/math"] == 0
