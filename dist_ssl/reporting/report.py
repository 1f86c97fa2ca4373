"""`report.html`: curves and pictures in one file, with no script and nothing to fetch."""

import base64
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from dist_ssl.config import text
from dist_ssl.config.schema import Config
from dist_ssl.console import printable
from dist_ssl.reporting.charts import SECTIONS, Chart
from dist_ssl.reporting.verdict import verdict
from dist_ssl.runs import folder
from dist_ssl.runs.metrics import Row, read_rows
from dist_ssl.runs.store import Store

_MOST_POINTS = 600
_MOST_SHEETS = 6
# The plot's box within the chart's 360 x 200 drawing.
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 345, 10, 175
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("dist_ssl.reporting", ""), autoescape=True, trim_blocks=True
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
    """The charts of a run's rows."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.curves: dict[str, Curve] = defaultdict(Curve)
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        for name, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value):
                self.curves[name].add(row["step"], value)

    def html(self) -> str:
        sections = {
            name: [self._draw(it) for it in charts if it.metrics[0] in self.curves]
            for name, charts in SECTIONS.items()
        }
        return _TEMPLATES.get_template("curves.html").render(sections=sections)

    def _draw(self, chart: Chart) -> dict[str, Any]:
        curves = {name: self.curves[name] for name in chart.metrics if name in self.curves}
        values = [value for curve in curves.values() for _, value in curve.points]
        ticks = _round_ticks(min(values), max(values))
        last_step = max(1, self.curves["step"].last[0])

        def x(step: float) -> float:
            return round(_LEFT + (_RIGHT - _LEFT) * step / last_step, 1)

        def y(value: float) -> float:
            return round(
                _BOTTOM - (_BOTTOM - _TOP) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1
            )

        return {
            "title": chart.title,
            "hint": chart.hint,
            "y_ticks": [(y(tick), f"{tick:.6g}") for tick in ticks],
            "x_ticks": [(x(step), f"{step:,}") for step in sorted({0, last_step // 2, last_step})],
            "lines": [
                {
                    "name": name,
                    "last": f"{curve.last[1]:,.0f}"
                    if curve.last[1] >= 1000
                    else f"{curve.last[1]:.3g}",
                    "points": [(x(step), y(value)) for step, value in curve.points],
                }
                for name, curve in curves.items()
            ],
        }


def curves_html(run_dir: Path) -> str:
    """The report's charts, as a fragment that needs nothing from its page and restyles nothing."""
    return Curves(read_rows(run_dir)).html()


def neighbour_sheets(run_dir: Path) -> list[tuple[int, Path]]:
    """Ours, by step. Any other file in the folder is somebody else's."""
    paths = (run_dir / folder.PICTURES).glob("neighbours-*.jpg")
    named = ((re.fullmatch(r"neighbours-([0-9]{8,})", path.stem), path) for path in paths)
    return sorted((int(name[1]), path) for name, path in named if name and path.is_file())


class Report:
    def __init__(self, store: Store, config: Config, total_steps: int) -> None:
        self.store, self.run_dir = store, store.root
        self.config, self.total_steps = config, total_steps
        self.curves = Curves()
        self.warnings: list[str] = []
        self._evaluations: list[Row] = []

    def add(self, row: Row) -> None:
        self.curves.add(row)
        if "loss" not in row:
            self._evaluations.append(row)

    def verdict(self, state: str, step: int) -> str:
        has_backbone = state in ("finished", "paused")
        return verdict(self.run_dir, self._evaluations, step if has_backbone else None)

    def write(self, state: str, step: int, error: str | None = None) -> None:
        sheets = neighbour_sheets(self.run_dir)
        if len(sheets) > _MOST_SHEETS:
            last = len(sheets) - 1
            sheets = [sheets[last * n // (_MOST_SHEETS - 1)] for n in range(_MOST_SHEETS)]
        pairs = self.run_dir / folder.PICTURES / "pairs.jpg"
        saved = self.config.saved()
        page = _TEMPLATES.get_template("report.html").render(
            name=printable(self.run_dir.name),
            config=saved,
            config_text=text.dump(saved),
            state=state,
            step=step,
            total_steps=self.total_steps,
            verdict=self.verdict(state, step),
            warnings=[printable(it) for it in (*self.warnings, error) if it],
            curves=self.curves.html(),
            pairs=[_inline(pairs)] if pairs.is_file() else [],
            neighbours=[(at, _inline(path)) for at, path in sheets],
        )
        self.store.put(folder.REPORT, page.encode(errors="replace"), durable=False)


def _round_ticks(low: float, high: float) -> list[float]:
    rough = max(high - low, abs(high) * 1e-3) / 4 or 0.25
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * times for times in (1, 2, 5, 10, 20) if unit * times >= rough)
    first = math.floor(low / gap)
    return [gap * n for n in range(first, max(first + 1, math.ceil(high / gap)) + 1)]


def _inline(path: Path) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(path.read_bytes()).decode()
