"""A comparison of runs as a table for the terminal, and as a page that opens offline."""

import json
import re
import shutil
import textwrap
from pathlib import Path
from typing import Any

from dist_ssl.console import counted, duration, printable
from dist_ssl.errors import UserError
from dist_ssl.runs.reporting.comparison import Comparison
from dist_ssl.runs.reporting.curves import TEMPLATES, together_html
from dist_ssl.runs.scores import HEAD_MIOU, HEAD_TOP1, KNN, MIOU, RECALL, ZERO_SHOT, Kind, main_kind
from dist_ssl.storage.disk import Disk

_OUR_TITLE = re.compile(r"<title>[\d,]+ runs? · dist-ssl</title>".encode())
_LEGEND = (
    "Time is that of the training steps. Start, best and end are the score (%) during training: "
    "kNN, unless another is named. Rank is the last effective rank. The eval scores and linear are "
    "from the latest eval at the last step."
)
_LINEAR = Kind("linear_top1", "linear_error", "linear")
_GAP, _LEAST_WIDTH = "  ", 40


def _cells(row: dict[str, Any]) -> dict[str, str]:
    best, rank = row["best"], row["effective_rank"]
    main = main_kind(best or {}) or KNN

    def score(found: dict[str, Any] | None, kind: Kind = main, *, error: bool = True) -> str:
        if not found or found.get(kind.key) is None:
            return ""
        spread = found.get(kind.error_key) if error else None
        return f"{found[kind.key]:.1f}" + ("" if spread is None else f" ± {spread:.1f}")

    return {
        "run": row["run"],
        "state": row["state"],
        "steps": f"{row['step']:,}/{row['total_steps']:,}" if row["total_steps"] else "",
        "time": duration(row["seconds"]),
        "score": "" if main == KNN else main.in_text,
        "start": score(row["start"], error=False),
        "best": f"{score(best, error=False)} at {best['step']:,}" if best else "",
        "end": score(row["end"]),
        "eval head": score(row["eval"], HEAD_TOP1) or score(row["eval"], HEAD_MIOU),
        "eval recall": score(row["eval"], RECALL),
        "eval zero-shot": score(row["eval"], ZERO_SHOT),
        "eval mIoU": score(row["eval"], MIOU),
        "eval kNN": score(row["eval"], KNN),
        "linear": score(row["eval"], _LINEAR),
        "rank": "" if rank is None else f"{rank:.1f}",
        "settings": " ".join(f"{key}={_as_typed(own)}" for key, own in row["settings"].items()),
    }


def _as_typed(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)


def _table(comparison: Comparison) -> list[list[str]]:
    """The titles, then a row for each run. A column with nothing in it is left out."""
    rows = list(map(_cells, comparison.rows))
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    return [titles, *([_one_line(row[title]) or "-" for title in titles] for row in rows)]


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def as_text(comparison: Comparison, width: int | None = None) -> str:
    """No line is longer than `width`, which is by default the terminal's."""
    width = max(_LEAST_WIDTH, width or shutil.get_terminal_size((100, 0)).columns)
    names, *columns = map(list, zip(*_table(comparison), strict=True))
    if _width_of([names, *columns]) <= width:
        return _aligned([names, *columns])
    # Runs get numbers. Their names and settings follow the scores, where they can wrap.
    numbers = ["#", *map(str, range(1, len(names)))]
    settings = columns.pop() if columns[-1][0] == "settings" else ["-"] * len(names)
    tables = [[numbers]]
    for column in columns:
        if _width_of([*tables[-1], column]) > width:
            tables.append([numbers])
        tables[-1].append(column)
    indent, runs = " " * (_width_of([numbers]) + len(_GAP)), []
    for number, name, own in zip(numbers[1:], names[1:], settings[1:], strict=True):
        runs += _wrapped(name, number.ljust(len(indent)), width)
        runs += _wrapped(own, indent + _GAP, width) if own != "-" else []
    return "\n\n".join([*map(_aligned, tables), "\n".join(runs)])


def _width_of(columns: list[list[str]]) -> int:
    return len(_GAP.join(max(column, key=len) for column in columns))


def _aligned(columns: list[list[str]]) -> str:
    widths = [_width_of([column]) for column in columns]
    rows = zip(*columns, strict=True)
    return "\n".join(_GAP.join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _wrapped(text: str, start: str, width: int) -> list[str]:
    indents: dict[str, Any] = {"initial_indent": start, "subsequent_indent": " " * len(start)}
    return textwrap.wrap(text, width, break_on_hyphens=False, **indents)


def write_page(comparison: Comparison, path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--html names the page to write, and {path} does not end in .html.")
    if path.is_file() and not _OUR_TITLE.search(Disk(path.parent).get(path.name, 0, 1000) or b""):
        raise UserError(f"{path} exists, and is no page that compare wrote. Choose another name.")
    page = TEMPLATES.get_template("comparison.html").render(
        name=counted(len(comparison.rows), "run"),
        table=_table(comparison),
        legend=_LEGEND,
        curves=together_html({_one_line(name): own for name, own in comparison.curves.items()}),
    )
    try:
        Disk(path.parent).put(path.name, page)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
