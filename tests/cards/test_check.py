"""`make gpu-check`'s own part: its refusals and its table."""

import subprocess
import sys

import pytest

from tests.cards import check


def test_it_stops_on_a_library_that_is_not_the_pinned_one(monkeypatch):
    assert check.unpinned() == []
    versions = {"transformers": "5.17.0", "torch": "2.7.1+hpu", "deepspeed": None}
    monkeypatch.setattr(check, "version_of", lambda name, real=check.version_of: versions.get(name, real(name)))
    with pytest.raises(
        SystemExit, match=r"torch is 2\.7\.1, and the pin is .*transformers is 5\.17\.0.*deepspeed is missing"
    ):
        check.main([])
    assert [line.split()[0] for line in check.unpinned(("torch", "deepspeed"))] == ["transformers"]


def test_it_stops_without_a_card(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match="This needs a GPU or an HPU, but"):
        check.main([])


def test_the_table_names_what_failed_and_counts_a_skip_as_failed(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest\n"
        "@pytest.mark.parametrize('method', ['lora', 'full'])\n"
        "def test_a_method(method): assert method == 'lora'\n"
        "def test_skipped(): pytest.skip()\n"
        "def test_the_estimate(record_property): record_property('figure', '3 MB')\n"
    )
    options = "--junitxml=report.xml", "-o", "junit_family=xunit1", "-p", "no:hypothesispytest"
    subprocess.run([sys.executable, "-m", "pytest", *options], cwd=tmp_path, capture_output=True)
    assert check.table(tmp_path / "report.xml").splitlines()[2:] == [
        "| a method | 1 of 2 | 0 | **FAILED** full |",
        "| skipped | 0 of 1 | 0 | **FAILED** |",
        "| the estimate | 1 of 1 | 0 | 3 MB |",
    ]
