"""A user's file is loaded as Python would import it, and apart from other folders' modules."""

import asyncio
import sys

import pytest

from ftpipe.scorers.function import FunctionScorer
from ftpipe.scorers.rewards import RewardScorers
from ftpipe.training.objective_needs import Rewards
from tests.scorers.test_scorers import answered

ANSWERS = [answered(text, "") for text in ("a", "bb", "ccc")]


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def files(sources):
        for name, source in sources.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(source)

    return files


def rewards_of(*names):
    settings = dict.fromkeys(Rewards.__dataclass_fields__) | {"rewards": list(names), "max_new_tokens": 8}
    return [each.scores(ANSWERS) for each in RewardScorers.of(Rewards(**settings)).scorers.values()]


def test_the_functions_of_a_file_share_its_state(write):
    source = "SEEN = []\ndef first(completions):\n    SEEN.extend(completions)\n    return [0] * 3\n"
    write({"mine.py": source + "def second(completions):\n    return list(map(len, SEEN))\n"})
    assert rewards_of("mine.py:first", "mine.py:second")[1] == [1, 2, 3]


def test_each_folder_has_its_own_modules_also_where_they_are_imported_late(write):
    late = "def score(completions):\n    from utils import VALUE\n    return [VALUE] * 3\n"
    early = "from utils import VALUE\ndef score(completions):\n    return [VALUE] * 3\n"
    for number, source in enumerate([late, late, early]):
        write({f"in{number}/mine.py": source, f"in{number}/utils.py": f"VALUE = {number}"})
    path = list(sys.path)
    assert rewards_of(*(f"in{number}/mine.py:score" for number in range(3))) == [[0] * 3, [1] * 3, [2] * 3]
    assert "utils" not in sys.modules and sys.path == path


@pytest.mark.parametrize("opening", ["", "from .graders import score"])
def test_a_file_in_a_package_imports_from_it(write, opening):
    source = "from .sizes import size\nfrom lab import sizes\ndef score(completions):\n"
    source += "    return [size(each) * (sizes.size is size) for each in completions]\n"
    write({"lab/__init__.py": opening, "lab/graders.py": source, "lab/sizes.py": "size = len"})
    assert rewards_of("lab/graders.py:score") == [[1, 2, 3]]
    assert "lab.sizes" in FunctionScorer.load("lab/graders.py:score").imports


@pytest.mark.parametrize("name", ["pooled", "math"])
def test_a_process_pool_finds_the_files_functions(write, name):
    source = "import math\nfrom concurrent.futures import ProcessPoolExecutor\n"
    source += "def size(text):\n    return math.floor(len(text))\ndef score(completions):\n"
    source += "    with ProcessPoolExecutor(1) as pool:\n        return list(pool.map(size, completions))\n"
    write({f"in/{name}.py": source})
    assert rewards_of(f"in/{name}.py:score") == [[1, 2, 3]]


def test_a_module_that_the_calling_program_has_set_up_is_shared(write, monkeypatch, tmp_path):
    write({"options.py": "VALUE = 1", "mine.py": "import options\nscore = lambda completions: [options.VALUE] * 3"})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "options", None)
    del sys.modules["options"]
    __import__("options").VALUE = 7
    assert rewards_of("mine.py:score") == [[7] * 3]


def test_an_async_function_keeps_its_loop_also_under_a_running_one():
    one_at_a_time = asyncio.Semaphore(1)

    async def size(text):
        async with one_at_a_time:
            await asyncio.sleep(0)
            return len(text)

    async def score(completions):
        return await asyncio.gather(*map(size, completions))

    async def as_in_a_notebook():
        return scorer.scores(ANSWERS)

    scorer = FunctionScorer.of(score)
    assert scorer.scores(ANSWERS) == scorer.scores(ANSWERS) == asyncio.run(as_in_a_notebook()) == [1, 2, 3]
