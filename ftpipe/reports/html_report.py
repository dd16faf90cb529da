"""Writes a run's report.html and summary.html, self-contained files without scripts, and draws their charts as SVG."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import leather
import yaml
from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from ftpipe.data.dropped_rows import describe_drops
from ftpipe.pipeline.atomic_files import replacing
from ftpipe.pipeline.progress import count, duration, size
from ftpipe.pipeline.setting_declarations import nested
from ftpipe.reports.data_findings import checked_rows, places, preference, sections
from ftpipe.reports.redaction import PathShortener, public_config, public_record
from ftpipe.reports.run_metrics import RunMetrics
from ftpipe.runs.git_ignore import SUMMARY
from ftpipe.runs.run import REPORT
from ftpipe.training.objective import sequence_names
from ftpipe.training.objective_metrics import LOSS, REWARD_PREFIX, Metric

Point = tuple[int, float]
COLORS = ("#2f6fde", "#e8710a", "#12a071", "#b04fd6", "#d93a5b", "#0aa2c0", "#a08a12", "#7a8699")
_MOST_POINTS = 300
# A longer training curve is drawn faintly, under its average.
_NOISY_STEPS = 100
# Finding a scale's ticks takes longer than drawing, and most charts have the same few scales.
_scale = lru_cache(256)(leather.Linear)


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    # Unset: the next of COLORS.
    color: str | None = None
    faint: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    # ElementTree has escaped the series' names.
    svg: Markup


def chart(
    title: str,
    series: Sequence[Series],
    *,
    label: Callable[[float], str] = "{:.4g}".format,
    from_zero: bool = True,
    last_step: int = 0,
    size: tuple[int, int] = (360, 190),
) -> Chart | None:
    """Draw the series overlaid, or return None if they have no points. The x axis reaches at least `last_step`."""
    finite = [[point for point in each.points if math.isfinite(point[1])] for each in series]
    curves = [thinned(points) for points in finite]
    values = [value for points in curves for _, value in points]
    if not values:
        return None
    # leather's ticks fail on extreme numbers, so it is given values of about one.
    unit = 10.0 ** math.floor(math.log10(max(map(abs, values)) or 1))
    low, high = min(values) / unit, max(values) / unit
    if from_zero or high - low < 1e-2:
        low, high = min(low, 0), max(high, 0)
    drawing = leather.Chart()
    for number, (each, points) in enumerate(zip(series, curves, strict=True)):
        color = (each.color or COLORS[number % len(COLORS)]) + ("55" if each.faint else "")
        scaled = [(step, value / unit) for step, value in points]
        if len(points) > 1:
            drawing.add_line(scaled, name=each.name, stroke_color=color, width=1 if each.faint else 2)
        elif points:
            drawing.add_dots(scaled, name=each.name, fill_color=color)
    steps = _scale(0, max(3, last_step, *(points[-1][0] for points in curves if points)))
    drawing.set_x_scale(steps)
    grain = 10.0 ** (math.floor(math.log10(high - low or 1)) - 1)
    drawing.set_y_scale(_scale(math.floor(low / grain) * grain, math.ceil(high / grain) * grain))
    drawing.add_x_axis([tick for tick in steps.ticks() if tick % 1 == 0], lambda tick, *_: compact(float(tick)))
    drawing.add_y_axis(tick_formatter=lambda tick, *_: label(float(tick) * unit))
    root = ElementTree.Element("svg", viewBox=f"0 0 {size[0]} {size[1]}", role="img")
    root.append(drawing.to_svg_group(*size))
    return Chart(title, Markup(ElementTree.tostring(root, encoding="unicode")))


def thinned(points: Sequence[Point]) -> list[Point]:
    """Downsample a curve without losing spikes, by keeping each bucket's minimum and maximum."""
    if len(points) <= _MOST_POINTS:
        return list(points)
    stretches = _stretches(points, _MOST_POINTS // 2)
    extremes = {pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)}
    return sorted({points[0], *extremes, points[-1]})


def averaged(points: Sequence[Point], count: int = 50) -> list[Point]:
    """Smooth a curve to at most `count` points, by averaging equal-sized buckets."""
    return [
        (stretch[len(stretch) // 2][0], sum(value for _, value in stretch) / len(stretch))
        for stretch in _stretches(points, count)
    ]


def compact(number: float) -> str:
    for unit, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if unit <= number < 1e12:
            return f"{number / unit:.3g}{suffix}"
    return f"{number:.3g}"


def _stretches(points: Sequence[Point], count: int) -> list[Sequence[Point]]:
    length = max(1, math.ceil(len(points) / count))
    return [points[start : start + length] for start in range(0, len(points), length)]


def write_report(folder: Path) -> None:
    """Write report.html and, once a run has stopped training, the summary that holds none of its data."""
    run = RunMetrics(folder)
    steps = run.record.get("training", {}).get("planned_steps") or run.record.get("planned_steps", 0)
    totals = {name: sum(line.get(name, 0) for line in run.metrics) for name in ("tokens", "shared_tokens", "seconds")}
    primary = run.objective.metrics.primary
    has_summary = bool(run.metrics) and run.record.get("status") != "running"
    figures = partial(
        write_page,
        template="report.html",
        name=run.folder_name,
        planned_steps=steps,
        steps=len(run.metrics),
        totals=totals,
        losses=run.curve("loss") if primary == LOSS else [],
        held_out=_held_out(run),
        primary=primary.name,
        peak_memory=max((value for _, value in run.curve("peak_memory")), default=None),
        loss_chart=_paired_chart(run, primary.title, primary.name, steps, from_zero=False, size=(620, 400)),
        metric_charts=_metric_charts(run, steps),
        charts=_other_charts(run, steps),
        step_times=_step_times(run),
        now=time.strftime("%Y-%m-%d %H:%M:%S %Z"),
    )
    paths = PathShortener(run)
    figures(
        folder / REPORT,
        run=paths.record(run.record),
        config=paths.settings(run.shown_settings),
        groups=[line for line in run.metrics if "shown" in line],
        sequence_names=sequence_names(run.objective),
        summary=has_summary and SUMMARY,
    )
    if has_summary:
        figures(folder / SUMMARY, run=public_record(run), config=nested(public_config(run)), is_summary=True)


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render one of the templates in `templates/` to a file, which is replaced atomically."""
    page = _templates().get_template(template).render(**values)
    with replacing(path) as scratch:
        # A file's name may hold bytes that are not Unicode.
        scratch.write_text(page, encoding="utf-8", errors="replace")


@cache
def _templates() -> Environment:
    environment = Environment(loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(number=_number, size=_size, duration=duration, counted=count, drops=describe_drops)
    environment.filters.update(yaml=_yaml, percent=_percent, coverage_chart=_coverage_chart)
    environment.filters.update(sections=sections, checked_rows=checked_rows, places=places, preference=preference)
    return environment


def _held_out(run: RunMetrics) -> dict[str, str]:
    """Map each held-out metric's display name to its values, formatted as "before → after"."""
    metrics = LOSS, run.score_metric, *(each for each in run.objective.metrics.logged if each.is_printed)
    changes = {each: _change(run, f"eval_{each.name}") for each in metrics}
    return {
        each.label: " → ".join(map(_percent if each.is_share else _number, values))
        for each, values in changes.items()
        if values
    }


def _change(run: RunMetrics, name: str) -> list[float]:
    """Return a held-out metric's values as [before training, after training], omitting any that is unknown."""
    curve = dict(run.curve(name))
    curve.pop(run.record.get("before_step", 0), None)
    before = run.held_out("before").get(name)
    after = run.held_out("after").get(name, curve[max(curve)] if curve else None)
    return [value for value in (before, after) if value is not None]


def _paired_chart(run: RunMetrics, title: str, name: str, steps: int, **looks: Any) -> Chart | None:
    """Return a chart of one metric on the training rows and on the held-out rows."""
    points = run.curve(name)
    series = [Series("training", points, COLORS[0], faint=len(points) > _NOISY_STEPS)]
    if series[0].faint:
        series.append(Series("training, averaged", averaged(points), COLORS[0]))
    series.append(Series("held out", run.curve(f"eval_{name}"), COLORS[1]))
    return chart(title, series, last_step=steps, **looks) if points else None


def _metric_charts(run: RunMetrics, steps: int) -> list[Chart]:
    charts, scores = [], Series("held out", run.curve("eval_score"), COLORS[1])
    if len(scores.points) > 2:
        label = _percent if run.score_metric.is_share else compact
        charts.append(chart("Held-out score", [scores], label=label, last_step=steps, size=(620, 240)))
    declared = run.objective.metrics
    rewards = [Metric(name, name) for line in run.metrics[:1] for name in line if name.startswith(REWARD_PREFIX)]
    # The primary metric has the large chart, and a single reward would only repeat it.
    others = [each for each in declared.logged if each != declared.primary]
    for each in [*rewards, *others] if len(rewards) > 1 else others:
        looks = {"label": _percent} if each.is_share else {}
        charts.append(_paired_chart(run, each.title, each.name, steps, size=(620, 240), **looks))
    return [each for each in charts if each]


def _other_charts(run: RunMetrics, steps: int) -> list[Chart]:
    figures: list[tuple[str, str, Callable[[float], str]]] = [
        ("Learning rate", "lr", lambda rate: f"{rate:.3g}" if rate >= 0.01 or not rate else _scientific(rate)),
        ("Gradient norm", "grad_norm", compact),
        ("Tokens per second", "tokens_per_second", compact),
        ("Peak memory, GB", "peak_memory", lambda peak: f"{peak / 1e9:.3g}"),
        ("Loss scale", "loss_scale", compact),
    ]
    charts = (
        chart(title, [Series(title, run.curve(name))], label=label, last_step=steps, size=(300, 172))
        for title, name, label in figures
    )
    return [each for each in charts if each]


def _coverage_chart(coverage: list[dict[str, float]]) -> Chart | None:
    points = [(round(100 * each["answered"]), each["accuracy"]) for each in reversed(coverage)]
    title = "Accuracy against the percentage of rows answered"
    return chart(title, [Series("accuracy", points)], label=_percent, from_zero=False, last_step=100, size=(620, 280))


def _step_times(run: RunMetrics) -> dict[str, float]:
    """Return the number of steps reused from earlier training, the seconds saved, and the seconds spent."""
    stages = run.record.get("stages", {})
    if "tokenize" not in stages or run.shown_settings.get("until") == "tokenize":
        # The folder's steps are an earlier command's.
        return {"reused": 0, "saved": 0, "spent": 0}
    is_cached = "train" in stages and stages["train"]["status"] == "cached"
    reused = len(run.metrics) if is_cached else run.record.get("resumed_from", 0)
    seconds = [line["seconds"] for line in run.metrics]
    return {"reused": reused, "saved": sum(seconds[:reused]), "spent": sum(seconds[reused:])}


def _scientific(number: float) -> str:
    digits, _, exponent = f"{number:.2e}".partition("e")
    return f"{float(digits):g}e{int(exponent)}"


def _number(value: Any) -> str:
    if not isinstance(value, int | float):
        return "–"
    if isinstance(value, int) or 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return _scientific(value) if 0 < abs(value) < 1e-3 else f"{value:.4g}"


def _percent(share: Any) -> str:
    return f"{100 * share:.3g}%" if isinstance(share, int | float) else "–"


def _yaml(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)


def _size(value: Any) -> str:
    return size(value) if isinstance(value, int | float) else "–"
