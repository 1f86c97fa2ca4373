"""The scores by which a run is judged, and which of them counts when it has several."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dist_ssl.runs.metrics import Row


class Kind(NamedTuple):
    # The keys of the score, in percent, and of its standard error.
    key: str
    error_key: str
    title: str

    @property
    def in_text(self) -> str:
        """The title, where it begins no sentence."""
        return self.title[0].lower() + self.title[1:]


RECALL = Kind("mean_recall_r1", "mean_recall_error", "Mean recall at 1")
ZERO_SHOT = Kind("zero_shot_top1", "zero_shot_error", "Zero-shot accuracy")
KNN = Kind("knn_top1", "knn_error", "kNN")
MIOU = Kind("miou", "miou_error", "Patch mIoU")
HEAD_TOP1 = Kind("head_top1", "head_error", "Accuracy")
HEAD_MIOU = Kind("head_miou", "head_error", "mIoU")
KINDS = (HEAD_TOP1, HEAD_MIOU, RECALL, ZERO_SHOT, MIOU, KNN)


def main_kind(row: Mapping[str, Any]) -> Kind | None:
    return next((kind for kind in KINDS if row.get(kind.key) is not None), None)


def comparable(rows: Iterable[Row], since: int) -> tuple[Kind | None, list[Row]]:
    """The kind that counts at the end, and the rows that have it from the step `since` on."""
    scored = [(main_kind(row), row) for row in rows if row["step"] >= since and main_kind(row)]
    last = scored[-1][0] if scored else None
    return last, [row for kind, row in scored if kind == last]
