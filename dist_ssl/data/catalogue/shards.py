"""What is known of a shard before it is read, and how its faults are worded."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from dist_ssl.config.fields import is_url
from dist_ssl.data.catalogue.selection import Selection
from dist_ssl.errors import UserError
from dist_ssl.redaction import redact_urls
from dist_ssl.storage.faults import Forbidden
from dist_ssl.storage.locations import file_name, without_query

COMPRESSED = (".tar.gz", ".tgz")
TARS = (".tar", *COMPRESSED)
PARQUET = (".parquet", ".parq", ".pq")


def is_shard_name(location: str, extensions: tuple[str, ...] = TARS + PARQUET) -> bool:
    name = file_name(location)
    return name.lower().endswith(extensions) and not name.startswith(".")


@dataclass(slots=True)
class Shard:
    """A tar or Parquet file, or all the images of a folder or a CSV file."""

    url: str
    # Short, free of credentials and unique in its data set.
    name: str = ""
    count: int | None = None
    size: int | None = None
    unpacked_size: int | None = None
    # Of the samples, so the same wherever and however the shard is stored.
    digest: str | None = None
    # Changes when the file does.
    stamp: str | None = None
    skipped: bool = False
    # The count is another program's, and may be a little off.
    count_is_unverified: bool = False
    selection: Selection = Selection()  # noqa: RUF009
    # For Parquet: the column of labels, if not the usual one, and whether its set has no other.
    label_field: str | None = None
    is_alone: bool = True
    # For Parquet: whether its labels are part of its digest, as a tar's always are.
    digests_labels: bool = False
    # For a folder: of more of each file than `digest` is. Releases up to 0.2.0 recorded none.
    # For other data: of its captions if those are read, and else of its masks if it has any.
    content: str | None = None

    def select(self, selection: Selection) -> None:
        """What was counted under other rules is forgotten."""
        if self.count_is_unverified:
            # Other programs count a sample once, however many images it has.
            holds = selection.groups or selection.photos_only or selection.takes_one
        else:
            holds = selection.gives_the_samples_of(self.selection)
        # With captions, the rows of one image are one sample.
        if not holds or (selection.captions and self.is_parquet):
            self.count, self.digest, self.count_is_unverified = None, None, False
        self.selection = selection

    @property
    def rules(self) -> tuple:
        """With the file's content, these decide its index."""
        return self.selection, self.label_field, self.is_alone, self.digests_labels

    @property
    def location(self) -> str:
        return redact_urls(self.url) if is_url(self.url) else self.url

    @property
    def is_parquet(self) -> bool:
        return is_shard_name(self.url, PARQUET)

    @property
    def is_compressed(self) -> bool:
        return without_query(self.url).lower().endswith(COMPRESSED + PARQUET)

    @property
    def needs_cache(self) -> bool:
        return is_url(self.url) or self.is_compressed


def shard_error(faults: Sequence[tuple[Shard, str]], skipped: Sequence[str]) -> UserError:
    names = [*skipped, *(shard.name for shard, _ in faults)]
    items = [name if re.fullmatch(r"[\w./-]+", name) else json.dumps(name) for name in names]
    override = f"data.skip_shards=[{','.join(items)}]"
    lines = [f"The shard {shard.location} {fault}." for shard, fault in faults[:20]]
    forbidden = all(
        is_url(shard.url) and fault.startswith(Forbidden.WORDS) for shard, fault in faults
    )
    mend = "Use credentials that may read it" if forbidden else "Restore it"
    if len(faults) > 20:
        return UserError("\n".join([*lines, f"So it is with {len(faults) - 20:,} more shards."]))
    way_out = f"{mend}, or go on without its samples by adding {shlex.quote(override)}"
    return UserError("\n".join([*lines, way_out]))
