import json
import shutil
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dist_ssl
from dist_ssl.evaluation import search
from dist_ssl.evaluation.embedding_folder import COMMON_COLUMNS, EmbeddingFolder
from dist_ssl.storage.disk import Disk
from dist_ssl.storage.opening import open_store
from tests.rigs import files
from tests.rigs.jobs import Job
from tests.rigs.plugins import Small
from tests.rigs.runs import TEACHER

COLUMNS = COMMON_COLUMNS.append(pa.field("embedding", pa.list_(pa.float32(), 3)))


def folder_of(path, vectors, sizes):
    """The key of a row is its number."""
    folder, edges = EmbeddingFolder(Disk(path)), np.cumsum([0, *sizes])
    with ExitStack() as held:
        folder.claim(held)
        for number, part in enumerate(np.split(np.arange(len(vectors)), edges[1:-1])):
            rows = [{"shard": "s", "key": str(row), "embedding": vectors[row]} for row in part]
            folder.write(range(number, number + 1), pa.Table.from_pylist(rows, COLUMNS))
        folder.wait()
    return folder


@settings(max_examples=25)
@given(st.lists(st.integers(0, 12), min_size=1, max_size=4).filter(sum), st.integers(0, 99))
def test_a_pass_over_parts_finds_what_the_whole_matrix_does(tmp_path_factory, sizes, seed):
    random = np.random.default_rng(seed)
    distinct = random.normal(size=(20, 3)).astype(np.float32)
    kinds = random.integers(0, 20, sum(sizes))
    folder = folder_of(tmp_path_factory.mktemp("vectors"), distinct[kinds], sizes)
    unit = distinct / np.linalg.norm(distinct, axis=1, keepdims=True)
    cosines = (unit @ unit.T)[np.ix_(kinds, kinds)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "_ROWS_AT_ONCE", 5)
        patch.setattr(search, "_BYTES_OF_A_BLOCK", 150)
        matches = search.nearest_rows(folder, torch.from_numpy(distinct[kinds[-1:]]), 7)
        pairs = list(search.near_duplicates(folder, 0.9))
        copies = list(search.near_duplicates(folder, 1))
    order = np.argsort(-cosines[-1], kind="stable")[:7]
    assert [int(match.key) for match in matches] == order.tolist()
    assert [match.cosine for match in matches] == pytest.approx(cosines[-1, order], abs=1e-6)
    nearest = np.tril(cosines, -1).max(1)
    assert [int(pair.image.key) for pair in pairs] == np.flatnonzero(nearest >= 0.9).tolist()
    for cosine, image, earlier in pairs:
        row, other = int(image.key), int(earlier.key)
        assert other < row and [cosine, cosines[row, other]] == pytest.approx([nearest[row]] * 2)
    assert len(copies) == len(kinds) - len(set(kinds))


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedded")
    photos = files.write_photos(folder / "photos", 9)
    shutil.copy(photos / "ant/003.png", photos / "cat/copy\n.png")
    dist_ssl.embed(TEACHER, photos, folder / "vectors", {"eval.part_size": 4, "eval.fit": "pad"})
    return photos, folder / "vectors"


def test_by_image_and_for_duplicates(embedded, tmp_path):
    photos, vectors = embedded
    query = photos / "ant/003.png"
    found = dist_ssl.search(TEACHER, vectors, image=query, top=99)
    assert len(found) == 10 and {match.path for match in found[:2]} == {
        "ant/003.png",
        "cat/copy\n.png",
    }
    assert found[1].cosine == pytest.approx(1) and found[2].cosine < found[1].cosine
    exported = dist_ssl.export(TEACHER, tmp_path / "same.safetensors")
    own = {"image": query.read_bytes(), "top": 99, "backbone": Small()}
    assert dist_ssl.search(exported, vectors, **own) == found

    lines = (
        Job("search", TEACHER, vectors, "--image", query, "--top", 3, "--json").succeeds().stdout
    )
    assert [json.loads(line)["path"] for line in lines.splitlines()][2:] == [found[2].path]
    lines = Job("search", TEACHER, vectors, "--duplicates", "--cosine", 1).succeeds().stdout
    assert lines == "1.0000  cat/copy\\n.png  ant/003.png\n"


def test_refusals(embedded, tmp_path):
    photos, vectors = embedded
    other, query = TEACHER.parent.with_name("2") / "run", photos / "ant/003.png"

    def refused(words, model=TEACHER, folder=vectors, overrides=None, **options):
        with pytest.raises(dist_ssl.UserError, match=words):
            dist_ssl.search(model, folder, overrides, **options or {"image": query})

    refused("other weights or settings", other)
    refused("other weights or settings", overrides={"eval.fit": "crop"})
    refused("other weights or settings", overrides={"views.size": 48})
    refused("no text tower", text="a cat")
    refused("either a text or an image", text="a cat", image=query)
    refused("empty", text=" ")
    refused("at least 1", image=query, top=0)
    refused("missing.png", image=tmp_path / "missing.png")
    refused("no folder that", folder=photos)
    with pytest.raises(dist_ssl.UserError, match="other weights"):
        dist_ssl.near_duplicates(other, vectors)
    copy = shutil.copytree(vectors, tmp_path / "copy")
    min(copy.glob("part-*")).write_bytes(b"PAR1")
    refused("is damaged", folder=copy)
    (copy / "_SUCCESS").unlink()
    refused("has not finished", folder=copy)


def test_a_folder_of_version_2_in_a_bucket(embedded, tmp_path, s3):
    photos, vectors = embedded
    old = shutil.copytree(vectors, tmp_path / "old")
    table = pq.read_table(old / "_job.parquet")
    ((name, text),) = table.schema.metadata.items()
    job = {
        key: value for key, value in json.loads(text).items() if key not in ("features", "backbone")
    }
    table = table.replace_schema_metadata({name: json.dumps(job | {"version": 2})})
    pq.write_table(table, old / "_job.parquet")
    store = open_store(url := "s3://bucket/vectors")
    for file in old.glob("[_p]*"):
        store.put(file.name, file.read_bytes())
    query = photos / "bee/001.png"
    assert dist_ssl.search(TEACHER, url, image=query) == dist_ssl.search(
        TEACHER, vectors, image=query
    )
