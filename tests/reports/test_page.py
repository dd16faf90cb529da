import json
import os
import re
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ftpipe.pipeline.progress import duration
from ftpipe.reports import html_report, live_metrics
from ftpipe.reports.html_report import write_report
from tests.reports.pages import curves, page_of, parse, part, refreshes, words
from tests.support import write_rows
from tests.training.test_resume import at_step, crash


def add_to_record(folder, **facts):
    path = folder / "run.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **facts}))
    write_report(folder)


def test_a_finished_run_shows_its_curves_data_answers_and_command(pipeline):
    settings = (
        "train.max_steps=4",
        "train.eval_every=2",
        "data.eval_rows=4",
        "train.show_answers=1",
        "train.shuffle=false",
    )
    run = pipeline.run(*settings)
    page = page_of(run.path)
    figures = {figure.findtext(".//h3"): curves(figure) for figure in page.iter("figure")}
    assert {title: list(map(len, lines)) for title, lines in figures.items()} == {
        "Loss": [4, 3],
        **{title: [4] for title in ("Learning rate", "Gradient norm", "Tokens per second", "Peak memory, GB")},
    }
    heights = [-y for _, y in figures["Loss"][0]]
    assert sorted(range(4), key=heights.__getitem__) == sorted(range(4), key=run.losses.__getitem__)
    assert "{before:.4g} → {after:.4g}".format(**run.record["eval_loss"]) in words(page)
    assert "Rows used 16 4" in words(part(page, "data"))
    assert "train ran" in words(part(page, "time"))
    assert run.record["answers"][0]["prompt"] in words(part(page, "answers"))
    command = run.record["command"].replace(f"{pipeline.folder}/", "").replace(str(pipeline.model.parent), "…")
    assert part(page, "command").text == command
    assert not refreshes(page)

    pipeline.run(*settings)
    saved = duration(sum(line["seconds"] for line in run.metrics))
    assert f"5 of 5 stages. Reusing 4 steps saved {saved}" in words(part(page_of(run.path), "time"))


def test_the_sample_marks_the_answer_and_its_terminator(pipeline):
    data = write_rows(pipeline.folder / "one.jsonl", [{"question": "Où?", "answer": "日本 🙂"}])
    page = page_of(pipeline.run(f"data.path={data}", "until=tokenize").path)
    sample = part(page, "sample").find(".//pre")
    assert "".join(sample.itertext()).startswith("<|im_start|>user\nOù?<|im_end|>\n<|im_start|>assistant\n日本")
    assert [mark.text for mark in sample.iter("mark")] == ["日本 🙂<|im_end|>"]
    assert "stopped after tokenize" in words(page)


def test_checks_evaluations_overflows_and_savings_are_shown(finished_run):
    run = finished_run
    lines = [{**line, "loss": None, "grad_norm": None, "loss_scale": 1024.0, "skipped": True} for line in run.metrics]
    written = "".join(json.dumps(line) + "\n" for line in [*lines[:2], run.metrics[2]])
    (run.path / "metrics.jsonl").write_text(written + '{"step": 4, "lo')
    add_to_record(
        run.path,
        data={**run.record["data"], "available": 48, "dropped": {"empty": 2}},
        exports={
            "merged": {"path": "merged", "bytes": 2e9, "check": {"status": "failed", "kl": 0.5, "limit": 0.01}},
            "gguf": {"path": "model.gguf", "bytes": 5e6, "check": {"status": "not run", "reason": "no llama.cpp"}},
        },
        evaluations=[
            {"data": "a.jsonl", "step": 3, "rows": 8, "metric": "exact", "base": {"score": 0}, "tuned": {"score": 0.75}}
        ],
    )
    page = page_of(run.path)
    assert "merged 2.0 GB 0.5 0.01 – failed" in words(part(page, "exports"))
    assert "model.gguf 5.0 MB – – – not run no llama.cpp" in words(part(page, "exports"))
    assert "a.jsonl 3 8 – – 0.0% → 75.0% exact" in words(part(page, "evaluations"))
    assert "The bound left 36 of 48 rows (75%)" in words(part(page, "time"))
    assert "dropped: 2 empty" in words(part(page, "data"))
    assert "Loss scale" in words(part(page, "curves"))


@pytest.mark.usefixtures("warm_cache")
def test_the_page_follows_training_then_tells_of_its_failure_and_its_resumption(pipeline, monkeypatch):
    out, seen = pipeline.folder / "out", []
    settings = "output=out", "train.max_steps=5", "train.save_every=2"
    with monkeypatch.context() as patch:
        patch.setattr(live_metrics, "_LEAST_PAUSE_SECONDS", 0)
        patch.setattr(live_metrics, "_SHARE_OF_TIME", float("inf"))
        at_step(patch, 4, lambda backend: crash(seen.append(page_of(out))))
        with pytest.raises(ZeroDivisionError):
            pipeline.run(*settings)
    assert refreshes(seen[0])
    assert "Steps 3 of 5" in words(seen[0])
    assert not refreshes(page_of(out))
    assert "failed" in words(page_of(out).find(".//header"))
    assert part(page_of(out), "error").text == "ZeroDivisionError"
    pipeline.run(*settings)
    assert "Reusing 2 steps" in words(page_of(out))


@pytest.mark.usefixtures("warm_cache")
def test_steps_inside_the_pause_write_no_page(pipeline, monkeypatch):
    written = []
    monkeypatch.setattr(live_metrics, "_LEAST_PAUSE_SECONDS", 1e6)
    monkeypatch.setattr(html_report, "write_report", written.append)
    pipeline.run("train.max_steps=8")
    # Before the first step, after the last, and when the run ends.
    assert len(written) == 3


def test_a_page_that_cannot_be_written_is_a_warning(pipeline, monkeypatch, capsys):
    monkeypatch.setattr(html_report, "write_report", crash)
    assert pipeline.run().record["status"] == "done"
    assert "report.html: ZeroDivisionError" in " ".join(capsys.readouterr().err.split())


@pytest.fixture
def served(workspace):
    """The address of a server for `out`, and the paths that it is asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=workspace / "out")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def in_chromium(address, folder):
    """The document once it has loaded, and the browser's log."""
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --no-proxy-server --enable-logging=stderr --dump-dom --window-size=1280,900"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    places = f"--user-data-dir={folder / 'profile'}", f"--screenshot={folder / 'page.png'}"
    command = ["chromium", *flags.split(), loopback_only, *places, address]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    return parse(done.stdout), done.stderr


@pytest.mark.usefixtures("chromium")
def test_in_a_browser_the_page_asks_for_nothing_and_markup_in_data_stays_text(pipeline, served):
    address, asked = served
    markup = '"></pre></td></svg><img src="/image"><script>document.title="ran"</script>{{ 7 * 7 }}&amp;'
    data = write_rows(
        pipeline.folder / "<b>.jsonl", [{"question": f"{markup} {at}", "answer": markup} for at in range(6)]
    )
    run = pipeline.run(f"data.path='{data}'", "output=out", "data.eval_rows=1", "train.show_answers=1")
    export = {"path": markup, "check": {"status": markup, "reason": markup}}
    add_to_record(run.path, error=markup, command=markup, exports={markup: export}, evaluations=[{"data": markup}])

    page, log = in_chromium(f"{address}/report.html", pipeline.folder)
    assert asked == ["/report.html"]
    # A load or a script that the page's own policy had to block would be logged.
    assert "CONSOLE" not in log
    assert page.findtext(".//title") == "out · ftpipe"
    assert not {"script", "img", "iframe"} & {element.tag for element in page.iter()}
    for name in ("sample", "answers", "error", "command", "exports", "evaluations"):
        assert markup in "".join(part(page, name).itertext())
    assert "<b>.jsonl" in words(part(page, "reproduce"))
    assert len(page.findall(".//svg")) == 5
    assert not re.search(r"https?:|url\(|@import", (run.path / "report.html").read_text(encoding="utf-8"))
