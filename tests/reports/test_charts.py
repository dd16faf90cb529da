import math

import pytest

from ftpipe.reports.html_report import Series, averaged, chart, thinned
from tests.reports.pages import curves, parse


def read_off(drawing, side, pixel):
    """The value that the axis' own labels give a pixel."""
    coordinate = "y" if side == "left" else "x"
    labels = drawing.findall(f".//g[@class='axis {side}']//text")
    (low, at_low), *_, (high, at_high) = sorted((float(label.text), float(label.get(coordinate))) for label in labels)
    return low + (high - low) * (pixel - at_low) / (at_high - at_low)


@pytest.mark.parametrize("scale", [1e-9, 1, 1e30])
@pytest.mark.parametrize("from_zero", [True, False])
def test_overlaid_series_stand_where_the_axes_say(scale, from_zero):
    series = [Series("a", [(1, 2.5 * scale), (40, 1.5 * scale)]), Series("b", [(0, 3.1 * scale), (90, 1.7 * scale)])]
    made = chart("Loss", series, from_zero=from_zero)
    drawing = parse(made.svg)
    for each, curve in zip(series, curves(drawing), strict=True):
        assert [read_off(drawing, "bottom", x) for x, _ in curve] == pytest.approx([x for x, _ in each.points], abs=0.1)
        assert [read_off(drawing, "left", y) / scale for _, y in curve] == pytest.approx(
            [y / scale for _, y in each.points], abs=0.01
        )
    legend = [(key.findtext("text"), key[0].get("fill")) for key in drawing.findall(".//g[rect][text]")]
    assert legend == list(zip("ab", [path.get("stroke") for path in drawing.iter("path")], strict=True))
    assert legend[0][1] != legend[1][1]


@pytest.mark.parametrize("values", [[0], [7.0], [0, 0], [5, 5, 5], [1, 1 + 1e-12], [-2, -2], [1, math.nan, math.inf]])
def test_flat_short_and_broken_curves_are_visible(values):
    drawing = parse(chart("x", [Series("x", list(enumerate(values)))], from_zero=False).svg)
    heights = [float(dot.get("cy")) for dot in drawing.iter("circle")] or [y for _, y in curves(drawing)[0]]
    assert [read_off(drawing, "left", y) for y in heights] == pytest.approx(
        list(filter(math.isfinite, values)), abs=0.01
    )


def test_no_points_give_no_chart():
    assert chart("x", [Series("x", [])]) is None


def test_thinning_keeps_the_ends_and_a_single_spike():
    points = [(step, 9.0 if step == 54_321 else 2 + math.sin(step)) for step in range(1, 100_001)]
    kept = thinned(points)
    assert len(kept) < 310
    assert {points[0], (54_321, 9.0), points[-1]} <= set(kept)
    assert [value for _, value in averaged(points)] == pytest.approx([2] * 50, abs=0.01)
