import io
import pickle
import subprocess
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_ssl.config.schema import Data
from dist_ssl.data.catalogue import tars
from dist_ssl.data.catalogue.selection import ALL, Selection
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.catalogue.shards import Shard
from dist_ssl.data.decoding.images import BadImage
from dist_ssl.storage.faults import FileFault
from tests.rigs.files import tar_bytes

MEMBERS = [
    (f"{n}.{kind}", bytes([n + 1]) * size)
    for n in range(4)
    for kind, size in (("jpg", 700), ("cls", 1))
]
WHOLE = tar_bytes(MEMBERS)
END = 4 * (512 * 3 + 512 * 2)


def read_all(path, **known):
    with ShardStore(Data()).open(Shard(str(path), **known)) as (descriptor, table):
        return [
            (
                table.keys[row],
                table.read_image(descriptor, row),
                table.read(descriptor, row, tars.LABEL),
            )
            for row in range(len(table))
        ]


def samples(tmp_path, content, **known):
    path = tmp_path / "shard.tar"
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    return read_all(path, **known)


def test_awkward_names_and_orders(tmp_path):
    members = [
        ("a.jpg", b"A"),
        ("b.JPEG", b"B"),
        ("a.cls", b"1"),
        ("b.cls", b"2"),
        ("._a.jpg", b"fork"),
    ]
    members += [
        ("img.v1.jpg", b"V1"),
        ("img.v2.jpg", b"V2"),
        ("img.v1.cls", b"3"),
        ("img.v2.cls", b"4"),
    ]
    members += [
        ("d/x.left.png", b"L"),
        ("d/x.right.png", b"R"),
        ("d/x.cls", b"5"),
        ("d/._x.cls", b""),
    ]
    members += [("same.jpg", b"S"), ("same.cls", b"6"), ("same.jpg", b"T"), ("same.cls", b"7")]
    assert samples(tmp_path, tar_bytes(members), selection=Selection(ALL)) == [
        ("a", b"A", b"1"),
        ("b", b"B", b"2"),
        ("img.v1", b"V1", b"3"),
        ("img.v2", b"V2", b"4"),
        ("d/x.left", b"L", b"5"),
        ("d/x.right", b"R", b"5"),
        ("same", b"S", b"6"),
        ("same", b"T", b"7"),
    ]
    with pytest.raises(FileFault, match="unclear"):
        samples(tmp_path, tar_bytes([("a.jpg", b"A"), ("a.cls", b"1"), ("a.cls", b"2")]))


def test_nothing_is_unpickled_or_written(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    folder = tmp_path / "inner"
    folder.mkdir()
    members = [
        ("../a.jpg", b"A"),
        ("../a.pyd", pickle.dumps(Trap())),
        ("../a.pth", pickle.dumps(Trap())),
    ]
    assert samples(folder, tar_bytes(members)) == [("../a", b"A", None)]
    assert {path.name for path in tmp_path.rglob("*")} == {"inner", "shard.tar"}


def test_plain_tar_with_hard_links_and_long_names(tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/a.jpg").write_bytes(b"A")
    (tmp_path / f"d/{'é' * 80}.jpg").hardlink_to(tmp_path / "d/a.jpg")
    subprocess.run(["tar", "cf", "all.tar", "d"], cwd=tmp_path, check=True)
    assert sorted(read_all(tmp_path / "all.tar")) == [
        ("d/a", b"A", None),
        (f"d/{'é' * 80}", b"A", None),
    ]


def test_a_huge_member_is_bad_without_being_loaded(tmp_path):
    header = tarfile.TarInfo("huge.jpg")
    header.size = 2**34
    with (tmp_path / "huge.tar").open("wb") as file:
        file.write(header.tobuf())
        file.truncate(file.tell() + header.size + 1024)
    with pytest.raises(BadImage, match="256 MB"):
        read_all(tmp_path / "huge.tar")


@pytest.mark.parametrize(
    "content",
    [
        WHOLE[:900],
        WHOLE[:2560],
        WHOLE[:END],
        b"",
        WHOLE[:2560] + b"x" + WHOLE[2561:],
        WHOLE[:2560] + bytes(512) + WHOLE[3072:],
    ],
    ids=["in-a-member", "between-members", "no-end-marker", "empty", "bad-header", "blank-header"],
)
def test_damage_is_found_with_nothing_known_beforehand(content):
    with pytest.raises(FileFault):
        tars.scan(io.BytesIO(content))


@settings(max_examples=400)
@given(st.integers(0, END + 1200), st.binary(max_size=600), st.booleans())
def test_random_damage_gives_the_right_samples_or_a_named_error(tmp_path, at, junk, cut):
    damaged = WHOLE[:at] if cut else WHOLE[:at] + junk + WHOLE[at + len(junk) :]
    try:
        found = samples(tmp_path, damaged, count=4, digest=tars.scan(io.BytesIO(WHOLE)).digest)
    except FileFault as fault:
        assert damaged != WHOLE and str(fault)
    else:
        assert found == [(str(n), bytes([n + 1]) * 700, bytes([n + 1])) for n in range(4)]


def test_stale_offsets_are_never_used(tmp_path):
    path = tmp_path / "shard.tar"
    path.write_bytes(WHOLE)
    with ShardStore(Data()).open(Shard(str(path))) as (descriptor, table):
        path.write_bytes(tar_bytes(MEMBERS[::-1]))
        with pytest.raises(FileFault, match="changed"):
            table.read_image(descriptor, 0)
    assert read_all(path)[0][0] == "3"
