"""Line charts of metrics by step, as SVG for the HTML reports."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from xml.etree import ElementTree

import leather
from markupsafe import Markup

Point = tuple[int, float]
COLORS = ("#2f6fde", "#e8710a", "#12a071", "#b04fd6", "#d93a5b", "#0aa2c0", "#a08a12", "#7a8699")
_MOST_POINTS = 300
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
    """Downsample a curve, keeping its ends and each stretch's lowest and highest point so that no spike is lost."""
    if len(points) <= _MOST_POINTS:
        return list(points)
    stretches = _stretches(points, _MOST_POINTS // 2)
    extremes = {pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)}
    return sorted({points[0], *extremes, points[-1]})


def averaged(points: Sequence[Point], count: int = 50) -> list[Point]:
    """Smooth a curve to at most `count` points, each the mean of an equal stretch."""
    return [
        (stretch[len(stretch) // 2][0], sum(value for _, value in stretch) / len(stretch))
        for stretch in _stretches(points, count)
    ]


def compact(number: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= number < 1e12:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def _stretches(points: Sequence[Point], count: int) -> list[Sequence[Point]]:
    length = max(1, math.ceil(len(points) / count))
    return [points[start : start + length] for start in range(0, len(points), length)]
