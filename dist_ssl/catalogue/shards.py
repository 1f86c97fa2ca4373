"""What is known of a shard before it is read, and how its faults are worded."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from dist_ssl.config.fields import is_url
from dist_ssl.errors import UserError
from dist_ssl.redaction import redact_urls
from dist_ssl.storage.faults import Forbidden
from dist_ssl.storage.locations import without_query

COMPRESSED = (".tar.gz", ".tgz")
EXTENSIONS = (".tar", *COMPRESSED)


def is_shard_name(location: str) -> bool:
    name = without_query(location).rpartition("/")[2]
    return name.lower().endswith(EXTENSIONS) and not name.startswith(".")


@dataclass(slots=True)
class Shard:
    """A tar file, or a whole folder of images."""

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
    count_is_hearsay: bool = False

    @property
    def location(self) -> str:
        return redact_urls(self.url) if is_url(self.url) else self.url

    @property
    def is_compressed(self) -> bool:
        return without_query(self.url).lower().endswith(COMPRESSED)

    @property
    def needs_cache(self) -> bool:
        return is_url(self.url) or self.is_compressed


def shard_error(faults: Sequence[tuple[Shard, str]], skipped: Sequence[str]) -> UserError:
    names = [*skipped, *(shard.name for shard, _ in faults)]
    items = [name if re.fullmatch(r"[\w./-]+", name) else json.dumps(name) for name in names]
    override = f"data.skip_shards=[{','.join(items)}]"
    lines = [f"The shard {shard.location} {fault}." for shard, fault in faults[:20]]
    forbidden = all(is_url(it.url) and fault.startswith(Forbidden.WORDS) for it, fault in faults)
    mend = "Use credentials that may read it" if forbidden else "Restore it"
    if len(faults) > 20:
        return UserError("\n".join([*lines, f"So it is with {len(faults) - 20:,} more shards."]))
    way_out = f"{mend}, or go on without its samples by adding {shlex.quote(override)}"
    return UserError("\n".join([*lines, way_out]))
