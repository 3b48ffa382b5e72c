"""WebDataset tars: whole, odd and damaged."""

import bz2
import gzip
import io
import lzma
import tarfile

import pytest

from feedline_server.data import formats
from feedline_server.data.formats import InputFile, ReadOptions
from feedline_server.errors import DataError

TWO = [("0.jpg", b"\xff\xd8"), ("0.cls", b"3"), ("1.jpg", b"\xff" * 600), ("1.cls", b"4\n")]
RECORDS = [
    {"__key__": "0", "jpg": b"\xff\xd8", "cls": 3},
    {"__key__": "1", "jpg": b"\xff" * 600, "cls": 4},
]


def tar_of(members, form=tarfile.PAX_FORMAT):
    """A member's content is bytes, or the type of one that has none."""
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w", format=form) as tar:
        for name, content in members:
            header = tarfile.TarInfo(name)
            if isinstance(content, str):
                header.type, header.linkname = content.encode(), "/etc/passwd"
                tar.addfile(header)
            else:
                header.size = len(content)
                tar.addfile(header, io.BytesIO(content))
    return sink.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (path := tmp_path / "shard.tar").write_bytes(content)
        file = InputFile(str(path), path, "webdataset", len(content))
        return [
            dict(zip(chunk.columns, values, strict=True))
            for chunk in formats.read(file, ReadOptions(**options))
            for values in zip(*chunk.columns.values(), strict=True)
        ]

    return read


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        (".TAR", bytes),
        (".tar.gz", gzip.compress),
        (".tgz", gzip.compress),
        (".tar.xz", lzma.compress),
        (".tar.bz2", bz2.compress),
    ],
)
def test_a_tar_is_recognised(bench, suffix, compress):
    assert bench.rows(bench.write(f"a{suffix}", compress(tar_of(TWO)))) == RECORDS


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_the_key_ends_at_the_first_dot_of_the_base_name(read, form):
    key = f"v1.0/{'猫' * 60}"
    members = {
        "seg.PNG": b"a",
        "txt": "\ufeffé\n".encode(),
        "meta.json": b'{"a": [1]}',
        "json.gz": b"b",
    }
    junk = [(name, b"x") for name in ("v1.0/._a.jpg", "README.md", "plain", "__meta__/a.json")]
    named = [(f"{key}.{suffix}", content) for suffix, content in members.items()]
    assert read(tar_of([("v1.0", "5"), named[0], *junk, *named[1:]], form)) == [
        {"__key__": key, "seg.png": b"a", "txt": "é\n", "meta.json": {"a": [1]}, "json.gz": b"b"}
    ]


def test_a_name_is_only_text(bench):
    keys = ["../up", f"{bench.folder}/absolute"]
    bench.write("in/a.tar", tar_of([(f"{key}.jpg", b"x") for key in keys]))
    assert bench.rows("in") == [{"__key__": key, "jpg": b"x"} for key in keys]
    assert [path.name for path in bench.folder.rglob("*")] == ["in", "a.tar"]


def test_a_missing_member_is_null_with_a_warning(bench):
    bench.write("a.tar", tar_of([*TWO, ("2.jpg", b"x")]))
    assert bench.rows("a.tar") == [*RECORDS, {"__key__": "2", "jpg": b"x", "cls": None}]
    assert "no member .cls" in bench.open("a.tar")[1].warnings[0]
    assert not bench.open({"path": "a.tar", "columns": ["jpg"]})[1].warnings


def test_only_the_columns_in_use_are_decoded(bench):
    members = [("0.json", b'{"caption": "a"}'), ("0.cls", b"cat")]
    source = {"path": bench.write("a.tar", tar_of(members)), "columns": ["json.caption"]}
    assert bench.rows(source) == [{"json.caption": "a"}]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("x.jpg", b"a"), ("x.JPG", b"b")], "'x.JPG' appears twice"),
        ([("x.jpg", "2"), ("x.cls", b"1")], "'x.jpg' is a link"),
        ([("x.jpg", "1")], "'x.jpg' is a link"),
        ([("x.cls", b"cat")], "'x.cls', 'cat' is not a class's number"),
        ([("x.json", b"{")], "'x.json'.*not valid JSON"),
        ([("x.json", b"[" * 40 + b"]" * 40)], "'x.json'.*nested deeper"),
        ([("x.txt", b"\xe9")], "'x.txt'.*`encoding`"),
        ([("\udce9.jpg", b"a")], "is not UTF-8"),
    ],
)
def test_a_bad_sample_is_named_or_skipped(read, members, message):
    content = tar_of([*TWO[:2], *members, *TWO[2:]])
    with pytest.raises(DataError, match=rf"shard\.tar: .*{message}"):
        read(content)
    assert read(content, skip_bad=True) == RECORDS


def test_a_sample_in_two_places_is_refused(read):
    with pytest.raises(DataError, match="sample '0' are not next to each other"):
        read(tar_of([TWO[0], *TWO[2:], TWO[1]]), skip_bad=True)


def test_any_damage_names_the_tar(read):
    whole, end = tar_of(TWO), 11 * tarfile.BLOCKSIZE
    assert read(whole[:end]) == RECORDS
    packed = gzip.compress(whole)
    for damaged in [
        *(whole[:size] for size in range(256, end, 256)),
        whole[:1024] + b"?" + whole[1025:],
        whole[:2048] + bytes(512) + whole[2560:],
        whole[:2048] + bytes(2 << 20),
        whole + whole,
        packed[:-4],
        packed[:-8] + bytes(4) + packed[-4:],
        b"<html>Not found</html>" * 99,
    ]:
        with pytest.raises(DataError, match=r"shard\.tar is cut short"):
            read(damaged, skip_bad=True)


def test_a_range_names_every_tar(bench):
    for number in (8, 9, 10, 12):
        bench.write(f"s-{number:03}.tar", tar_of([(f"{number}.jpg", b"x")]))
    assert [row["__key__"] for row in bench.rows("s-{009..010}.tar")] == ["9", "10"]
    with pytest.raises(DataError, match=r"s-011\.tar matches no data file"):
        bench.rows("s-{009..012}.tar")
