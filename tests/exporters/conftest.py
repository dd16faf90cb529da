import pytest

from tests.exporters.measuring import HELD_OUT
from tests.support import write_rows


@pytest.fixture
def trained(pipeline, warm_cache):
    held_out = write_rows(pipeline.folder / "held_out.jsonl", HELD_OUT)
    usual = [f"data.eval_path={held_out}", "train.lr=1e-2", "train.max_steps=6", "train.show_answers=0"]

    def run(*more, checked=("adapter", "merged")):
        keys = {line.partition("=")[0] for line in more}
        finished = pipeline.run(*(line for line in usual if line.partition("=")[0] not in keys), *more)
        checks = {name: each["check"] for name, each in finished.record.get("exports", {}).items()}
        # A check that quietly does not run would otherwise go unnoticed.
        assert all(checks[name]["status"] == "passed" for name in checks.keys() & checked), checks
        return finished

    return run
