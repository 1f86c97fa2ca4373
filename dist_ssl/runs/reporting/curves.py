"""Metrics by step, drawn as SVG with no script."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jinja2

from dist_ssl.runs.metrics import Row
from dist_ssl.runs.reporting.charts import ACROSS_RUNS, SECTIONS, Chart

_MOST_POINTS = 600
# The plot's box within the chart's 360 x 200 drawing.
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 345, 10, 175
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("dist_ssl.runs.reporting", ""), autoescape=True, trim_blocks=True
)


class Curve:
    """A bounded number of evenly thinned points, and always the last."""

    def __init__(self) -> None:
        self._kept: list[tuple[int, float]] = []
        self._seen, self._stride = 0, 1
        self.last = (0, 0.0)

    def add(self, step: int, value: float) -> None:
        self.last = (step, value)
        if self._seen % self._stride == 0:
            self._kept.append(self.last)
        self._seen += 1
        if len(self._kept) > _MOST_POINTS:
            self._kept, self._stride = self._kept[::2], 2 * self._stride

    @property
    def points(self) -> list[tuple[int, float]]:
        return self._kept if self._kept[-1] == self.last else [*self._kept, self.last]


class Curves:
    """Those of a run's rows, by metric."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.curves: dict[str, Curve] = defaultdict(Curve)
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        for name, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value):
                self.curves[name].add(row["step"], value)

    def html(self) -> str:
        return _html(SECTIONS, self._lines, self.curves["step"].last[0])

    def _lines(self, chart: Chart) -> "list[_Line]":
        names = list(filter(self.curves.get, chart.metrics))
        return [_Line(name, style, self.curves[name]) for style, name in enumerate(names)]


def together_html(runs: dict[str, Curves]) -> str:
    """Each chart has a line for each run with that metric, in the run's own style."""

    def lines(chart: Chart) -> list[_Line]:
        found = ((name, run.curves.get(chart.metrics[0])) for name, run in runs.items())
        return [_Line(name, style, curve) for style, (name, curve) in enumerate(found) if curve]

    return _html(ACROSS_RUNS, lines, max(run.curves["step"].last[0] for run in runs.values()))


class _Line(NamedTuple):
    name: str
    style: int
    curve: Curve


def _html(
    layout: dict[str, tuple[Chart, ...]], lines_of: Callable[[Chart], list[_Line]], last_step: int
) -> str:
    sections = {
        name: [
            chart._asdict() | _draw(lines, max(1, last_step))
            for chart in charts
            if (lines := lines_of(chart))
        ]
        for name, charts in layout.items()
    }
    return TEMPLATES.get_template("curves.html").render(sections=sections)


def _draw(lines: list[_Line], last_step: int) -> dict[str, Any]:
    values = [value for line in lines for _, value in line.curve.points]
    ticks = _round_ticks(min(values), max(values))

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    return {
        "y_ticks": [(y(tick), f"{tick:.6g}") for tick in ticks],
        "x_ticks": [(x(step), f"{step:,}") for step in sorted({0, last_step // 2, last_step})],
        "lines": [
            {
                "name": name,
                "style": style,
                "last": format(curve.last[1], ",.0f" if curve.last[1] >= 1000 else ".3g"),
                "points": [(x(step), y(value)) for step, value in curve.points],
            }
            for name, style, curve in lines
        ],
    }


def _round_ticks(low: float, high: float) -> list[float]:
    rough = max(high - low, abs(high) * 1e-3) / 4 or 0.25
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * times for times in (1, 2, 5, 10, 20) if unit * times >= rough)
    first = math.floor(low / gap)
    return [gap * n for n in range(first, max(first + 1, math.ceil(high / gap)) + 1)]
