"""`report.html`: curves and pictures in one file, with no script and nothing to fetch."""

import base64
import re
from pathlib import Path

from dist_ssl.config import text
from dist_ssl.config.schema import Config
from dist_ssl.console import printable
from dist_ssl.runs import folder
from dist_ssl.runs.metrics import Row, is_training_row
from dist_ssl.runs.reporting.confusion import confusion_lines
from dist_ssl.runs.reporting.curves import TEMPLATES, Curves
from dist_ssl.runs.reporting.pictures import lines_of
from dist_ssl.runs.reporting.verdict import too_short, verdict
from dist_ssl.storage.disk import Disk

# The pictures that each evaluation draws anew.
SHEETS = NEIGHBOURS, CAPTIONS, PATCHES, MISTAKES = "neighbours", "captions", "patches", "mistakes"
_MOST_SHEETS = 6


def sheets_by_step(run_dir: Path, kind: str) -> list[tuple[int, Path]]:
    """Ours, by step. Any other file in the folder is somebody else's."""
    paths = (run_dir / folder.PICTURES).glob(f"{kind}-*.jpg")
    named = ((re.fullmatch(kind + r"-([0-9]{8,})", path.stem), path) for path in paths)
    return sorted((int(name[1]), path) for name, path in named if name and path.is_file())


class Report:
    def __init__(self, store: Disk, config: Config, total_steps: int) -> None:
        self.store, self.run_dir = store, store.root
        self.total_steps, self._saved = total_steps, config.saved()
        self._config_text = text.dump(self._saved)
        self._too_short = too_short(config, total_steps)
        self.curves = Curves()
        self.warnings: list[str] = []
        self._evaluations: list[Row] = []

    def add(self, row: Row) -> None:
        self.curves.add(row)
        if not is_training_row(row):
            self._evaluations.append(row)

    def verdict(self, state: str, step: int) -> str:
        has_backbone = state in ("finished", "paused")
        change = verdict(self.store, self._evaluations, step if has_backbone else None)
        return f"{change} {self._too_short}".strip() if state == "finished" else change

    def write(self, state: str, step: int, error: str | None = None) -> None:
        pairs, data = (self.run_dir / folder.PICTURES / name for name in ("pairs.jpg", "data.jpg"))
        scored = next((row for row in reversed(self._evaluations) if "confusion" in row), {})
        mistakes = dict(sheets_by_step(self.run_dir, MISTAKES)).get(scored.get("step", -1))
        page = TEMPLATES.get_template("report.html").render(
            name=printable(self.run_dir.name),
            config=self._saved,
            config_text=self._config_text,
            state=state,
            step=step,
            total_steps=self.total_steps,
            verdict=self.verdict(state, step),
            warnings=[printable(line) for line in (*self.warnings, error) if line],
            curves=self.curves.html(),
            data=[(lines_of(data.read_bytes()), _inline(data))] if data.is_file() else [],
            pairs=[_inline(pairs)] if pairs.is_file() else [],
            neighbours=self._sheets(NEIGHBOURS),
            captions=self._sheets(CAPTIONS),
            patches=self._sheets(PATCHES),
            scored=scored,
            confusion=confusion_lines(scored["confusion"]) if scored else [],
            mistakes=[(lines_of(mistakes.read_bytes()), _inline(mistakes))] if mistakes else [],
        )
        self.store.put(folder.REPORT, page.encode(errors="replace"), durable=False)

    def _sheets(self, kind: str) -> list[tuple[int, list[str], str]]:
        """Some from all over the run: each one's step, lines of text and picture."""
        sheets = sheets_by_step(self.run_dir, kind)
        if len(sheets) > _MOST_SHEETS:
            last = len(sheets) - 1
            sheets = [sheets[last * n // (_MOST_SHEETS - 1)] for n in range(_MOST_SHEETS)]
        return [
            (step, lines_of(path.read_bytes()) if kind == CAPTIONS else [], _inline(path))
            for step, path in sheets
        ]


def _inline(path: Path) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(path.read_bytes()).decode()
