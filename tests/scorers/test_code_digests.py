"""Two scoring functions have one identity only if they score alike, and a repeated one keeps its identity."""

import functools
import operator
import re
import sys
import threading
from dataclasses import dataclass

import numpy as np
import pytest

from ftpipe.scorers.function import FunctionScorer

# Each defines `score` with the value N somewhere.
SOURCES = {
    "constant": "score = lambda completions: [len(each) > N for each in completions]",
    "text": "score = lambda completions: ['N' in each for each in completions]",
    "set": "score = lambda completions: [each in {'a', 'N'} for each in completions]",
    "closure": "score = (lambda n: lambda completions: [n])(N)",
    "default": "def score(completions, n=N): return [n]",
    "keyword default": "def score(completions, *, n=N): return [n]",
    "global": "n = N\ndef score(completions): return [n for _ in completions]",
    "global of a helper": "n = {'a': [N]}\ndef helper(): return n\ndef score(completions): return helper()",
    "pattern": "p = re.compile('N')\ndef score(completions): return [p.search(each) for each in completions]",
    "array": "w = np.array([N])\ndef score(completions): return w",
    "partial": "score = functools.partial(lambda n, completions: [n], N)",
    "partial's keyword": "score = functools.partial(lambda completions, n: [n], n=N)",
    "object": "class S:\n def __init__(s, n): s.n = n\n def __call__(s, completions): return [s.n]\nscore = S(N)",
    "slots": "@dataclass(slots=True)\nclass S:\n n: int\n def __call__(s, completions): return [s.n]\nscore = S(N)",
    "class attribute": "class S:\n n = N\n def __call__(s, completions): return [s.n]\nscore = S()",
    "method": "class S:\n def of(s, completions): return [s.n]\ns = S()\ns.n = N\nscore = s.of",
    "decorated": "@functools.lru_cache\ndef score(completions): return [N]",
    "getter": "get = operator.itemgetter(N)\ndef score(completions): return get(completions)",
    "recursive": "def score(completions): return score(completions[N:])",
    "beside a lock": "lock, n = threading.Lock(), N\ndef score(completions):\n with lock: return [n]",
}


def identity_of(source, value, blank_lines=0):
    names = {"re": re, "np": np, "functools": functools, "operator": operator, "threading": threading}
    names |= {"dataclass": dataclass, "__name__": "__main__"}
    exec("\n" * blank_lines + source.replace("N", str(value)), names)
    return FunctionScorer.of(names["score"]).identity


@pytest.mark.parametrize("kind", SOURCES)
def test_a_value_that_a_function_holds_or_reads_is_in_its_identity(kind):
    assert identity_of(SOURCES[kind], 1) != identity_of(SOURCES[kind], 2)
    if kind != "beside a lock":
        assert identity_of(SOURCES[kind], 1) == identity_of(SOURCES[kind], 1, blank_lines=3)


def test_two_lambdas_on_one_line_differ_and_a_librarys_caches_do_not_count():
    first, second = (lambda completions: re.search("a", completions), lambda completions: re.search("b", completions))
    before = FunctionScorer.of(first).identity
    first("text"), re.compile("new to the cache")
    assert FunctionScorer.of(first).identity == before != FunctionScorer.of(second).identity


def test_a_function_follows_the_modules_beside_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "grading").mkdir()
    (tmp_path / "grading/__init__.py").write_text("from .limits import MOST\n")
    (tmp_path / "unused.py").write_text("")
    (tmp_path / "mine.py").write_text("import json\nfrom grading import MOST\ndef score():\n    return MOST\n")
    loaded = []
    for most in (1, 2):
        (tmp_path / "grading/limits.py").write_text(f"MOST = {most}\n")
        loaded.append(FunctionScorer.load(f"{tmp_path}/mine.py:score"))
    assert "grading" not in sys.modules
    assert [each.function() for each in loaded] == [1, 2]
    assert loaded[0].imports.keys() == {"grading", "grading.limits"} and loaded[0].imports != loaded[1].imports
    # Runs have stored the digest of the file alone.
    assert loaded[0].identity == loaded[1].identity
