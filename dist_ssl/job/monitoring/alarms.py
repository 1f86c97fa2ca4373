"""Warnings about a run, from its rows. Each has a title and advice, and comes once in a launch."""

from collections.abc import Iterable, Iterator

from dist_ssl.methods import is_supervised
from dist_ssl.runs.metrics import Row, is_training_row
from dist_ssl.runs.scores import main_kind
from dist_ssl.training.schedule import Schedule

_SPREAD_OF_A_COLLAPSE = 0.02
# Some healthy heads start with little spread, so in the warm-up only none at all counts.
_SPREAD_OF_A_COLLAPSE_IN_WARMUP = 1e-3
_SECONDS_OF_WAITING_TO_WARN = 30
# Untrained heads start a little above the worst level.
_STEPS_ABOVE_THE_WORST = 20
_FEW_DIRECTIONS = 10
_EARLY = 0.25  # of a run
_GENTLER = "Try a lower optim.lr, a longer optim.warmup_epochs or less optim.weight_decay"

Alarm = tuple[str, str]


class Alarms:
    """`earlier` are the rows of the run's earlier launches."""

    def __init__(
        self, schedule: Schedule, workers: int, on_gpu: bool, earlier: Iterable[Row] = ()
    ) -> None:
        self.schedule, self.workers = schedule, workers
        # A CPU that loads for itself has nothing better to do with that time.
        self._most_waiting = 0.25 if on_gpu or workers else 0.6
        self._ranked = [row for row in earlier if row.get("effective_rank")]
        self._starved_for, self._last_step = 0.0, 0
        self._above_since: int | None = None
        self._raised: set[str] = set()

    def new_in(self, row: Row) -> list[Alarm]:
        found = self._of_training(row) if is_training_row(row) else self._of_evaluation(row)
        new = [alarm for alarm in found if alarm[0] not in self._raised]
        self._raised.update(title for title, _ in new)
        return new

    def _of_training(self, row: Row) -> Iterator[Alarm]:
        step, config = row["step"], self.schedule.config
        in_warmup = step <= self.schedule.warmup_steps
        least = _SPREAD_OF_A_COLLAPSE_IN_WARMUP if in_warmup else _SPREAD_OF_A_COLLAPSE
        if row.get("spread", 1) < least:
            yield (
                "The projections have collapsed",
                f"At step {step:,} all images map to nearly one point (spread "
                f"{row['spread']:.2g}). {_GENTLER}, and look at the views in report.html.",
            )
        is_above = not in_warmup and row["loss"] > row.get("loss_worst", row["loss"])
        self._above_since = (self._above_since or step) if is_above else None
        if config.log.health and step - (self._above_since or step) >= _STEPS_ABOVE_THE_WORST:
            yield (
                "The loss is above its worst level",
                f"Since step {self._above_since:,} it has been higher than if all images mapped to "
                f"one point ({row['loss']:.3g} against {row['loss_worst']:.3g}). {_GENTLER}.",
            )
        images = min(step - self._last_step, config.log.every_steps) * self.schedule.batch_size
        is_starved = row["data_wait"] > self._most_waiting
        self._starved_for = self._starved_for + images / row["images_per_s"] if is_starved else 0.0
        self._last_step = step
        if config.log.health and self._starved_for > _SECONDS_OF_WAITING_TO_WARN:
            yield (
                "The devices are waiting for data",
                f"{row['data_wait']:.0%} of the time goes to loading. Try more data.workers (now "
                f"{self.workers}) and cores, smaller images (pack --max-side), or a faster disk.",
            )

    def _of_evaluation(self, row: Row) -> Iterator[Alarm]:
        rank = row.get("effective_rank")
        # Labels draw the features towards one direction for each class, as they should.
        if rank is None or is_supervised(self.schedule.config.method):
            return
        # With labels, the rank is measured on other images.
        alike = [earlier for earlier in self._ranked if main_kind(earlier) == main_kind(row)]
        self._ranked.append(row)
        # Random weights spread noise over many directions, which early training gives up.
        settled_at = 0.0
        if not self.schedule.config.model.init:
            settled_at = max(self.schedule.warmup_steps, _EARLY * self.schedule.total_steps)
        counted = [
            earlier for earlier in alike if earlier["step"] >= settled_at or rank < _FEW_DIRECTIONS
        ]
        most = max((earlier["effective_rank"] for earlier in counted), default=0)
        if rank < most / 2:
            yield (
                "The features have lost rank",
                f"At step {row['step']:,} they use about {rank:.1f} directions, where they used "
                f"{most:.1f}. {_GENTLER}; an earlier checkpoint, or the start, may be better.",
            )
