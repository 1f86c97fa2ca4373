"""Other programs read the folder, and each version of it goes on.

`stored/1` holds the embeddings of the stored run and shards of version 1, and `stored/2` those of
its own photos by the stored run of version 2. Never make them again.
"""

import shutil
import threading
from pathlib import Path

import polars
import pyarrow.parquet as pq
import pytest
import torch

from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation.embed import embed
from tests.rigs.jobs import wait_until

CPU = torch.device("cpu")
HERE = Path(__file__).parent


def test_embed_leaves_a_folder_for_polars_and_nothing_else(tmp_path, unbroken, photos):
    threads, random = set(threading.enumerate()), torch.get_rng_state()
    tf32 = torch.backends.cudnn.allow_tf32
    arguments = (unbroken, [str(photos)], tmp_path)
    assert embed(*arguments, ["eval.part_size=40"], World(CPU)) == (tmp_path, 90)
    # The error holds the call's frames, and with them any lock that was not closed.
    with pytest.raises(UserError, match="begun with") as refusal:
        embed(*arguments, [], World(CPU))
    assert embed(*arguments, ["eval.part_size=40"], World(CPU)).rows == 90 and refusal.value
    assert polars.read_parquet(tmp_path).to_dicts() == pq.read_table(tmp_path).to_pylist()
    assert polars.read_parquet(tmp_path / "*.parquet").height == 90
    assert torch.equal(random, torch.get_rng_state()) and torch.backends.cudnn.allow_tf32 == tf32
    wait_until(lambda: set(threading.enumerate()) <= threads, 5)


@pytest.mark.parametrize(
    ("vectors", "run", "data", "part_size"),
    [
        ("stored/1", "../stored/1/run", "../stored/1/shards", 5),
        ("stored/2/vectors", "../stored/2/run", "stored/2/photos", 4),
    ],
)
def test_a_stored_folder_goes_on(tmp_path, vectors, run, data, part_size):
    out = shutil.copytree(HERE / vectors, tmp_path / "out")
    before = pq.read_table(out).to_pydict()
    kept, *_, last = sorted(out.glob("part-*"))
    last.unlink()
    written_at = kept.stat().st_mtime_ns
    arguments = (HERE / run, [str((HERE / data).resolve())], out)
    with pytest.raises(UserError, match=rf"eval\.part_size={part_size}"):
        embed(*arguments, [], World(CPU))
    for _ in range(2):
        embed(*arguments, [f"eval.part_size={part_size}"], World(CPU))
        after = polars.read_parquet(out).to_dict(as_series=False)
        torch.testing.assert_close(*(torch.tensor(table["embedding"]) for table in (after, before)))
        assert after | {"embedding": None} == before | {"embedding": None}
    assert kept.stat().st_mtime_ns == written_at
