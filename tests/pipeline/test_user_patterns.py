"""A user's pattern means what it does in Python's `re`, and cannot take all the time or the memory."""

import re

import pytest

from ftpipe import InputError
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.pipeline.user_patterns import UserPattern
from ftpipe.scorers.builtin import Regex
from ftpipe.scorers.rewards import FormatReward
from tests.methods.test_targets import adapted
from tests.scorers.test_scorers import answered

TEXT = r'So \boxed{d}, \end{equation} {"a": 12} x{} {{b}} [{] aaa 2026-01-05 — done.'


@pytest.mark.parametrize(
    "pattern",
    [
        r"\\boxed{d}",
        r"\\end{equation}",
        r"\\boxed\{(.*?)\}",
        r'{"a": (\d+)}',
        r"x{}",
        r"{{1,2}b}{2}",
        r"[]{[]+",
        r"a{,2} ",
        r"(\d{2,}-){2}\d{2}",
        r"\N{EM DASH}",
        r"(?x) (?P<word> \w+ ) \. $  # the last word :)",
        r"(?i)SO(?= )",
    ],
)
def test_a_pattern_matches_as_in_python(pattern):
    *_, expected = re.finditer(pattern, TEXT)
    found = UserPattern(pattern, "eval.regex").last_match(TEXT)
    assert (found.span(), found.groups()) == (expected.span(), expected.groups())


def test_nested_repeats_that_hang_python_give_their_answer():
    pattern = r"^((\w+\s?)+)$"
    answers = [answered("word " * 40 + "!", "word"), answered("word", "word")]
    assert Regex(pattern).scores(answers) == FormatReward(pattern).scores(answers) == [0, 1]


@pytest.mark.parametrize("scorer", [Regex, FormatReward])
def test_a_match_that_takes_too_long_is_an_error_and_no_score(scorer, monkeypatch):
    monkeypatch.setattr("ftpipe.pipeline.user_patterns._SECONDS", 0.05)
    with pytest.raises(InputError, match=r"\(a\|aa\)\+\$ takes over the limit .* 'aaaa.*Rewrite it"):
        scorer("(a|aa)+$").scores([answered("a" * 70 + "!", "a")])


@pytest.mark.parametrize("pattern", ["a{200000}", "(a{500}){500}", "(?x)(a{500}) {500}", "(" * 17 + "a" + "+)" * 17])
@pytest.mark.parametrize("key", ["eval.regex", "objective.answer_regex", "objective.format_regex"])
def test_a_pattern_that_is_too_large_to_compile_is_refused_with_the_settings(workspace, key, pattern):
    grpo = ["objective=grpo", "objective.rewards=[regex,format]"]
    with pytest.raises(InputError, match=f"{key}=.*over the limit of 100,000 characters"):
        compose(HydraApp(), ["data.path=rows.jsonl", *grpo, f"{key}='{pattern}'"])


def test_a_target_of_many_wide_ranges_and_wildcards_gets_its_answer():
    assert adapted(targets=["layers.1-999999999.*.q_proj"]) == {"q1", "q10"}
    for pattern in ("0-9999." * 2000, "*?" * 200):
        with pytest.raises(InputError, match=r"method\.targets"):
            adapted(targets=[pattern])
