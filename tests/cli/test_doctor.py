import re
from dataclasses import replace

import pytest

from ftpipe.cli import doctor
from ftpipe.cli.main import main
from ftpipe.hardware.devices import DeviceInfo
from ftpipe.pipeline.package_versions import NEWEST_TESTED_TORCH
from tests.support import ROOT


def verdicts(printed):
    return re.findall(r"^\| (\w+) +\| (.+?) +\| (ok|FAILED) +\| +\d+ \| (.*) \|$", printed, re.MULTILINE)


@pytest.mark.slow
def test_doctor_lists_what_is_here_and_trains_on_each_device(workspace, capsys, monkeypatch):
    usual = doctor.cases_for

    def cases(kind, found):
        if kind != "cpu":
            return usual(kind, found)
        right = usual(kind, found)[0]
        (workspace.parent / "crash.py").write_text("import os\ndef reward(**_):\n    os._exit(1)\n")
        changes = {
            "wrong": ("train.max_grad_norm=1e-12",),
            "refused": ("train.optimizer=paged_adamw",),
            "crash": ("objective=grpo", f"objective.rewards=[{workspace.parent}/crash.py:reward]"),
        }
        return [*(replace(right, name=name, on_the_device=own) for name, own in changes.items()), right]

    monkeypatch.setattr(doctor, "cases_for", cases)
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert re.search(r"^packages .*torch \d", printed, re.MULTILINE) and "habana_frameworks" in printed
    wrong, refused, crash, *others = verdicts(printed)
    assert [each[1:3] for each in (wrong, refused, crash)] == [
        (name, "FAILED") for name in ("wrong", "refused", "crash")
    ]
    assert "learns otherwise" in wrong[3] and "paged_adamw" in refused[3] and "crashed" in crash[3]
    assert {each[2] for each in others} == {"ok"} and others[0][:2] == ("cpu", "LoRA in fp32")
    on_mlx = {case for kind, case, *_ in others if kind == "mlx"}
    assert on_mlx >= {"LoRA in fp32", "LoRA in bf16", "LoRA in fp16", "QLoRA", "1,100 tokens, exports"}
    assert f"3 of {len(others) + 3} cases FAILED on cpu" in printed and not list(workspace.iterdir())


@pytest.mark.parametrize(
    ("version", "is_named"), [("2.13.1+cpu", False), ("2.7.1+hpu", False), ("2.14.0a0", True), ("3.0", True)]
)
def test_a_torch_newer_than_any_tested_is_named(monkeypatch, capsys, version, is_named):
    monkeypatch.setattr(doctor, "installed_packages", lambda: {"torch": version})
    monkeypatch.setattr(doctor, "check_devices", lambda found: [doctor.CaseResult("cpu", "a | b", True, 0, "c | d")])
    main(["doctor"])
    assert (f"torch {version} is newer than any" in capsys.readouterr().out) == is_named


def test_the_table_has_the_headings_that_the_docs_show(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "check_devices", lambda found: [])
    main(["doctor"])
    headings = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("| Device"))
    assert headings in (ROOT / "docs" / "devices.md").read_text(encoding="utf-8")


def test_the_newest_tested_torch_is_the_pinned_one():
    assert f"\ntorch=={NEWEST_TESTED_TORCH}." in (ROOT / "constraints.txt").read_text()


def test_a_card_is_given_no_case_that_it_must_refuse():
    def settings(kind, **found):
        return {line for case in doctor.cases_for(kind, DeviceInfo(1, **found)) for line in case.on_the_device}

    assert "device.precision=bf16" not in settings("cuda", has_bf16=False, has_fp16=True)
    assert not {"device.precision=fp16", "train.optimizer=paged_adamw_8bit"} & settings("hpu")
