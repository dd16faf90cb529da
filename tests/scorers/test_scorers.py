"""What each scorer counts as right, and the figures that are made of the scores."""

import json

import numpy as np
import pytest
from scipy import stats

from ftpipe.data.chat.reply_parser import Reply
from ftpipe.data.eval_questions import Question
from ftpipe.data.sequences import Prompt
from ftpipe.pipeline.errors import InputError
from ftpipe.scorers import statistics
from ftpipe.scorers.base import Answered
from ftpipe.scorers.builtin import scorer_suiting
from ftpipe.scorers.function import FunctionScorer
from ftpipe.scorers.settings import EvalSettings


def answered(answer, reference, prompt="Why?", log_prob=0.0, **columns):
    given, wanted = (each if isinstance(each, Reply) else Reply(each) for each in (answer, reference))
    return Answered(Question(Prompt((1,)), prompt, wanted, 1, columns), given, [5], log_prob)


def calling(*calls):
    return Reply("", calls=[{"name": name, "arguments": arguments} for name, arguments in calls])


@pytest.mark.parametrize(
    ("name", "answer", "reference", "score"),
    [
        ("exact", " Paris\n", "Paris", 1),
        ("exact", "paris", "Paris", 0),
        ("exact", Reply("Paris", "It is in France."), "Paris", 1),
        ("json", '{"b": 1.0, "a": [2]}', '{"a":[2],"b":1}', 1),
        ("json", '{"a": true}', '{"a": 1}', 0),
        ("json", "{", "{}", 0),
        ("json", '```json\n{"a": 1}\n```\n', '{"a":1}', 1),
        ("json", "[" * 100_000, "{}", 0),
        ("regex", "#### 3, no: #### 1,200.", "So.\n#### 1200", 1),
        ("regex", "#### 12", "no number", None),
        ("number", "So 3 boxes cost $1,200.50.", "#### 1200.5", 1),
        ("number", "#### 18\nI hope that helps, 100%!", "18", 1),
        ("number", r"\boxed{\frac{1}{2}} in 3 steps", ".5", 1),
        ("number", "pages 3-5", "5", 1),
        ("number", "It is -5", "5", 0),
        ("number", "−$5", "-5.0", 1),
        ("number", "1e3", "1,000", 1),
        ("number", "1,2", "12", 0),
        ("number", "9" * 9000, "5", 0),
        ("number", "none", "5", 0),
        ("number", "5", "none", None),
        ("tool_call", calling(("b", {}), ("a", {"x": 1.0, "y": 2})), calling(("a", {"y": 2, "x": 1}), ("b", {})), 1),
        ("tool_call", calling(("a", {"x": "1"})), calling(("a", {"x": 1})), 0),
        ("tool_call", "Hello", "Hi", 1),
        ("tool_call", calling(("a", {})), "Hi", 0),
        ("rouge", "The cat sat.", "the cat sat on the mat", 2 / 3),
        ("rouge", "кот сидит", "Кот спит", 0.5),
        ("rouge", "猫が好き", "犬が好き", 0.75),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_counts_as_right(name, answer, reference, score):
    assert EvalSettings(name).build().scores([answered(answer, reference)]) == [pytest.approx(score)]


def test_fields_and_calls_are_scored_in_parts():
    wanted = json.dumps({"who": "Ada", "when": {"day": 1, "hours": [2, 3]}})
    given = [wanted, wanted.replace("3", "4"), "{"]
    parts = EvalSettings("json").build().parts([answered(each, wanted) for each in given])
    assert parts == {"valid JSON": 2 / 3, "field who": 2 / 3, "field when.day": 2 / 3, "field when.hours": 1 / 3}
    calls = [
        answered(calling((name, {"x": x})), calling(("a", {"x": 1}))) for name, x in (("a", 1), ("a", 2), ("b", 1))
    ]
    assert [*EvalSettings("tool_call").build().parts([*calls, answered("", "")]).values()] == [2 / 3, 1 / 3, 1]


@pytest.mark.parametrize(
    ("references", "picked"),
    [
        (
            ["2 + 3 = 5\n#### 5", "So it is $\\boxed{1,200}$.", "-0.5", "3 * 4 = 12, so she has 12.", "Answer: 7"],
            "same number",
        ),
        *(([each], "None") for each in ("2024-01-05", "10:30", "Elm Street 12", "AB-123", "I am 5 now")),
        (["\\boxed{x^2}"], "equal mathematics"),
        (["12"] * 30 + ["2\\sqrt{7}"], "equal mathematics"),
        (["Use \\n to end a line.", "Call f(1, 2) first, and then go on"] + ["Hello"] * 2, "None"),
        (["{}", "[1]"], "equal JSON"),
        (['{"n": 1}'], "equal JSON"),
        (["{}", "a"], "None"),
        ([calling(("a", {}))], "same tool"),
    ],
)
def test_auto_picks_by_the_answers(references, picked):
    assert str(scorer_suiting([answered("", each).question.reference for each in references])).startswith(picked)


def test_a_function_is_called_as_trl_calls_it():
    seen = []
    chat = [{"role": "user", "content": "Hi"}]
    answers = [answered("a", "", truth="a"), answered(calling(("f", {})), "", prompt=chat, level=3)]
    scorer = FunctionScorer.of(
        lambda completions, Truth, **rest: seen.append((completions, Truth, rest)) or np.array([1, np.nan])
    )
    assert scorer.scores(answers) == [1.0, None]
    message = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": calling(("f", {})).calls[0]}],
    }
    assert seen == [
        (["a", [message]], ["a", None], {"level": [None, 3], "prompts": ["Why?", chat], "completion_ids": [[5], [5]]})
    ]


def test_trls_own_reward_function_works_unchanged():
    from trl.rewards import think_format_reward

    chat = [{"role": "user", "content": "Hi"}]
    answers = [answered(reply, "", prompt=chat) for reply in (Reply("4", "2 and 2"), Reply("4"))]
    assert FunctionScorer.of(think_format_reward).scores(answers) == [1.0, 0.0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def mine(completions):\n    return 1 / 0", r"mine.py, line 2, with ZeroDivisionError"),
        ("def mine(completions):\n    return [1, 2]", "returned 2 values for 1 completions"),
        ("def mine(completions):\n    return 1", "returned int"),
        ("def mine(completions):\n    return ['1']", "returned '1'"),
        ("def mine(completions, truht): ...", "takes truht.*Did you mean truth"),
        ("def mina(completions): ...", "has no function mine. Did you mean mina"),
        ("def mine(:", "SyntaxError.*line 1"),
        ("import sys\nasync def mine(completions):\n    sys.exit(3)", "line 3, with SystemExit"),
        ("import sys\nsys.exit(3)", "line 2, with SystemExit"),
    ],
)
def test_a_faulty_function_is_explained(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=message):
        FunctionScorer.load(f"{tmp_path}/mine.py:mine").scores([answered("a", "a", truth="a")])


@pytest.mark.parametrize("size", [5, 60, 900])
def test_intervals_are_scipys(size):
    values, others = np.random.default_rng(size).random((2, size))
    for right in (0, size // 3, size):
        wilson = stats.binomtest(right, size).proportion_ci(method="wilson")
        assert statistics.interval_of([1.0] * right + [None] + [0.0] * (size - right)) == pytest.approx(
            [*wilson], abs=1e-6
        )
    paired = stats.ttest_rel(values, others).confidence_interval()
    assert statistics.paired_difference([*values], [*others])["interval"] == pytest.approx([*paired], abs=0.005)


def test_labels_get_precision_recall_confusions_and_the_surest_mistakes():
    pairs = [("a", "a"), ("a", "a"), ("a", "b"), ("a", "b"), ("b", "b"), ("made up", "c")]
    answers = [answered(*pair, prompt=str(at), log_prob=-1 / (at + 1)) for at, pair in enumerate(pairs)]
    assert [[*line.values()] for line in statistics.label_table(answers)] == [
        ["a", 2, 0.5, 1.0, 2 / 3],
        ["b", 3, 1.0, 1 / 3, 0.5],
        ["c", 1, None, 0.0, 0.0],
    ]
    assert statistics.confusions(answers)[0] == {"label": "b", "taken_for": "a", "rows": 2}
    mistakes = statistics.worst_mistakes(answers, EvalSettings("exact").build().scores(answers))
    assert [each["prompt"] for each in mistakes] == ["5", "3", "2"]
