import re

from ftpipe.cli.main import main
from ftpipe.commands import doctor


def test_doctor_lists_what_is_here_and_trains_on_each_device(workspace, capsys, monkeypatch):
    usual = doctor._checks_for
    monkeypatch.setattr(
        doctor, "_checks_for", lambda kind, found: ["fp32", "wrong", "refused"] if kind == "cpu" else usual(kind, found)
    )
    monkeypatch.setitem(doctor._CHECKS, "wrong", (["train.max_grad_norm=1e-12"], 0.25))
    monkeypatch.setitem(doctor._CHECKS, "refused", (["train.optimizer=paged_adamw"], 1))
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert re.search(r"^packages .*torch \d", printed, re.MULTILINE) and "habana_frameworks" in printed
    verdicts = re.findall(r"^  (\S+) +(ok|FAILED)", printed, re.MULTILINE)
    assert verdicts[:3] == [("fp32", "ok"), ("wrong", "FAILED"), ("refused", "FAILED")]
    assert verdicts[-4:] == [(name, "ok") for name in ("fp32", "bf16", "fp16", "4-bit")]
    assert printed.endswith("2 checks failed.\n") and not list(workspace.iterdir())
