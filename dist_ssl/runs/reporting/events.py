"""A run's rows as a TensorBoard event file."""

import time
from collections.abc import Iterable

from dist_ssl.errors import missing_extra
from dist_ssl.runs import folder
from dist_ssl.runs.metrics import Row
from dist_ssl.runs.reporting.charts import SECTIONS
from dist_ssl.storage.disk import Disk

_START, _END = "events.out.tfevents.", ".dist-ssl"
# TensorBoard groups its charts by what comes before the slash.
_TAGS = {
    metric: f"{section.lower()}/{metric}"
    for section, charts in SECTIONS.items()
    for chart in charts
    for metric in chart.metrics
}


def check_tensorboard() -> None:
    try:
        import tensorboard  # noqa: F401
    except ImportError:
        raise missing_extra("log.tensorboard", "tensorboard") from None


def forget_events(store: Disk) -> None:
    """Those of earlier launches can hold steps that will be taken again.

    Their files stay, empty: a TensorBoard that is open gets stuck on one that is gone.
    """
    for name, size in store.list(folder.TENSORBOARD).items():
        if size and name.startswith(_START) and name.endswith(_END):
            store.put(f"{folder.TENSORBOARD}/{name}", b"", durable=False)


class Events:
    """A launch's file has all rows from the first, so even after a kill each is there once."""

    def __init__(self, store: Disk, earlier: Iterable[Row]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        # A TensorBoard that is open goes on with the files whose names sort after the last it read.
        file = store.append_to(f"{folder.TENSORBOARD}/{_START}{time.time():.6f}{_END}")
        self._event, self._records = Event, RecordWriter(file)
        self._write(file_version="brain.Event:2")
        # This makes it drop the steps that it has from the file before.
        self._write(step=0, session_log={"status": SessionLog.START})
        self.add(*earlier)

    def add(self, *rows: Row) -> None:
        for row in rows:
            values = [
                {"tag": _TAGS.get(name, f"other/{name}"), "simple_value": value}
                for name, value in row.items()
                if isinstance(value, int | float) and name != "step"
            ]
            self._write(step=row["step"], summary={"value": values})
        self._records.flush()

    def close(self) -> None:
        self._records.close()

    def _write(self, **fields: object) -> None:
        self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())
