"""Folders of images, audio and video, as people have them."""

import os
import shutil
import unicodedata

import pytest

from feedline_server.data import PathResolver
from feedline_server.data.files.media import groups
from feedline_server.data.prepare.rebuild import PinnedSource
from feedline_server.errors import DataError, Forbidden
from feedline_server.spec.source import SourceSpec


def fill(bench, *names, folder="pets"):
    """Each file holds its own name."""
    for name in names:
        bench.write(f"{folder}/{name}", name)
    return folder


def listed(bench, path="pets", **keys):
    return PathResolver(bench.folder, None).files(SourceSpec(path=path, **keys))


def manifest(bench, **keys):
    return bench.job({"only": {"path": "pets", **keys}})[1]["only"]


def names_in(group):
    return [file.name.partition("/pets/")[2] for file in group.members]


def test_a_record_has_the_bytes_the_path_and_the_folder(bench):
    apart = unicodedata.normalize("NFD", "bébé")
    junk = ".DS_Store", "cat/Thumbs.db", "cat/._b.JPG", "__MACOSX/cat/._b.JPG", "README.md"
    more = "cat/Icon\r", "cat/b.JPG:Zone.Identifier", "cat/@eaDir/b.JPG/thumb.jpg"
    fill(bench, "猫/a b.wav", "cat/b.JPG", f"{apart}/_1.png", "cat/a.1.mp4", *junk, *more)
    expected = {f"{apart}/_1.png": "bébé", "cat/a.1.mp4": "cat", "cat/b.JPG": "cat"}
    assert bench.rows("pets") == [
        {"bytes": path.encode(), "path": path, "label": label}
        for path, label in (expected | {"猫/a b.wav": "猫"}).items()
    ]
    assert (manifest(bench).classes, manifest(bench).warnings) == (("bébé", "cat", "猫"), ())


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("pets/cat", ["a.jpg"]),
        ("pets/cat/a.jpg", ["a.jpg"]),
        ("pets/c*/*.jpg", ["cat/a.jpg"]),
        (("pets/dog", "pets/cat"), ["cat/a.jpg", "dog/a.jpg"]),
    ],
)
def test_a_path_starts_where_the_source_does(bench, path, expected):
    fill(bench, "cat/a.jpg", "dog/a.jpg")
    rows = bench.rows({"path": path})
    assert ([row["path"] for row in rows], rows[0]["label"]) == (expected, "cat")


def test_the_fingerprint_covers_labels_and_not_the_place(bench):
    fill(bench, "cat/a.jpg", "dog/a.jpg")
    first = manifest(bench).fingerprint
    shutil.copytree(bench.folder / "pets", bench.folder / "copy")
    assert manifest(bench, path="copy").fingerprint == first
    (bench.folder / "copy/dog").rename(bench.folder / "copy/fox")
    assert manifest(bench, path="copy").fingerprint != first


def test_groups_are_few_and_a_new_file_changes_only_its_own(bench):
    names = [f"{label}/{number:04}.png" for label in "abc" for number in range(1000)]
    fill(bench, *reversed(names))
    before = listed(bench)
    assert [name for group in before for name in names_in(group)] == names
    assert [len(group.members) for group in before] == [1125, 418, 631, 100, 726]
    fill(bench, "a/0000b.png")
    assert [group in before for group in listed(bench)] == [False] + [True] * (len(before) - 1)


def test_each_streamed_group_draws_on_every_class(bench, monkeypatch):
    monkeypatch.setattr(groups, "GROUP_FILES", 100)
    names = [f"{label}/{number:03}.png" for label in "abc" for number in range(150)]
    fill(bench, *names)
    found = [names_in(group) for group in listed(bench, streaming=True)]
    assert sorted(name for group in found for name in group) == names
    large = [{name[0] for name in group} for group in found if len(group) > 20]
    assert len(large) > 1
    assert all(labels == set("abc") for labels in large)


def test_a_lost_group_is_built_again_unless_its_folder_has_changed(bench):
    spec = SourceSpec(path=fill(bench, "cat/lost.jpg"))
    batch_schema, manifests = bench.job({"only": spec.path})

    def rebuild():
        bench.cache.discard("shards", manifests["only"].files[0].shard)
        source, resolver = PinnedSource("only", spec, manifests), PathResolver(bench.folder)
        bench.preparer.rebuild(batch_schema, source, resolver, lambda _: None)

    rebuild()
    assert bench.read(batch_schema, manifests["only"])[0]["bytes"] == b"cat/lost.jpg"
    fill(bench, "cat/new.jpg")
    with pytest.raises(DataError, match="pets/group-00000 has changed"):
        rebuild()


def test_a_streamed_folder_that_has_changed_is_refused(bench):
    batch_schema, manifests = bench.job({"a": {"path": fill(bench, "a.jpg"), "streaming": True}})

    def fetch(resolver):
        return bench.preparer.fetch(batch_schema, "a", manifests["a"].stream, [0], resolver, print)

    running, restarted = PathResolver(bench.folder), PathResolver.within([bench.folder])
    fill(bench, "b.jpg")
    assert fetch(running)[0].stats.samples == 1
    with pytest.raises(DataError, match=r"The folder .*pets/ has changed"):
        fetch(restarted)
    bench.write("pets/a.jpg", "another picture")
    with pytest.raises(DataError, match=r"a\.jpg has changed"):
        fetch(running)


@pytest.mark.parametrize(
    ("names", "keys", "message"),
    [
        (["train/cat/a.jpg", "test/cat/a.jpg"], {}, "pets holds the splits test, train"),
        (["x/seg_train/a.jpg", "x/seg_test/a.jpg"], {}, "x holds the splits seg_test, seg_train"),
        (["a.jpg", "rows.jsonl"], {}, r"rows.jsonl lies among media.*format: files.*\*.jsonl"),
        (["a.jpg", "a.xml"], {}, "a.xml is not of a known format.*format: files"),
        (["a.jpg"], {"expand": "file"}, "expand: {column: label}"),
        (["a.jpg", "b.jpg"], {"eval_path": "pets/b.jpg"}, "b.jpg is both trained and evaluated"),
    ],
)
def test_what_is_unclear_is_refused(bench, names, keys, message):
    with pytest.raises(DataError, match=message):
        manifest(bench, path=fill(bench, *names), **keys)


@pytest.mark.parametrize(
    ("names", "warning"),
    [
        (["n1/images/a.jpg", "n2/images/a.jpg"], "have the same `label`, 'images'"),
        (["cat/a.jpg", "cat/more/a.jpg"], "several depths"),
        (["cover.jpg", "cat/a.jpg"], "several depths"),
        (["train/cat.0.jpg", "train/dog.0.jpg"], "their `label` is 'train'"),
    ],
)
def test_labels_that_may_be_wrong_get_a_warning(bench, names, warning):
    fill(bench, *names)
    [given] = manifest(bench).warnings
    assert warning in given
    assert not manifest(bench, columns=["bytes"]).warnings


def test_two_spellings_of_a_label_get_a_warning(bench):
    bench.write("pets/metadata.csv", "file_name,label\na.jpg,dog\nb.jpg, Dog\n")
    [warning] = manifest(bench, path=fill(bench, "a.jpg", "b.jpg")).warnings
    assert "' Dog' and 'dog' are two classes" in warning


def test_classes_may_be_named_like_splits_and_splits_may_be_listed(bench):
    labels = "bullet_train", "test_tube", "train"
    fill(bench, *(f"{split}/{label}/a.jpg" for split in ("train", "val") for label in labels))
    found = manifest(bench, path=["pets/train", "pets/val"])
    assert (found.samples, found.classes, found.warnings) == (6, labels, ())


def test_the_format_passes_over_other_files_or_takes_any(bench):
    fill(bench, "cat/a.jpg", "cat/a.xml", "rows.jsonl")
    found = manifest(bench, format="files")
    assert (found.samples, "2 file(s)" in found.warnings[0]) == (1, True)
    [row] = bench.rows({"path": "pets/*/*.xml", "format": "files"})
    assert row == {"bytes": b"cat/a.xml", "path": "cat/a.xml", "label": "cat"}


def test_an_empty_file_is_a_bad_record(bench):
    bench.write(f"{fill(bench, 'cat/a.jpg')}/cat/b.jpg", "")
    with pytest.raises(DataError, match=r"b\.jpg is empty"):
        manifest(bench)
    found = manifest(bench, on_bad_record="skip")
    assert (found.samples, found.skipped) == (1, {"bad": 1})


def test_a_pointer_or_a_name_in_another_encoding_is_named(bench):
    bench.write("pets/a.jpg", "version https://git-lfs.github.com/spec/v1\noid sha256:00\n")
    with pytest.raises(DataError, match=r"a\.jpg is a Git LFS pointer"):
        manifest(bench)
    bench.write(os.fsdecode(b"pets/caf\xe9.jpg"), "x")
    with pytest.raises(DataError, match=r"caf.*is not UTF-8"):
        manifest(bench)


def test_a_link_cannot_leave_the_roots(bench):
    fill(bench, "a.jpg")
    (bench.folder / "pets/b.jpg").symlink_to(bench.folder / bench.write("secret", "x"))
    with pytest.raises(Forbidden):
        PathResolver.within([bench.folder / "pets"]).files(SourceSpec(path="."))


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        (
            "metadata.jsonl",
            [{"file_name": "x/é.jpg", "label": "10"}, {"file_name": "./a.jpg", "label": "7"}],
            {},
        ),
        ("metadata.csv", "\ufefffile_name;label;\r\nx\\é.jpg;10;\r\na.jpg ;7;\r\n;;\r\n", {}),
        (
            "Metadata.CSV",
            "file_name,label\rx/é.jpg,10\ra.jpg,7".encode("cp1252"),
            {"encoding": "windows-1252"},
        ),
    ],
)
def test_metadata_gives_the_columns(bench, name, content, keys):
    apart = unicodedata.normalize("NFD", "x/é.jpg")
    bench.write(f"{fill(bench, 'a.jpg', apart)}/{name}", content)
    assert bench.rows({"path": "pets", "columns": {"bytes": None, "label": "int64"}, **keys}) == [
        {"bytes": b"a.jpg", "label": 7},
        {"bytes": apart.encode(), "label": 10},
    ]


def test_each_row_of_each_metadata_file_is_a_record(bench):
    fill(bench, "x/a.jpg", "y/a.jpg")
    bench.write("pets/x/metadata.jsonl", [{"file_name": "a.jpg", "text": t} for t in "12"])
    bench.write("pets/y/metadata.csv", "file_name,text\na.jpg,3\n")
    assert bench.rows("pets") == [
        {"bytes": path.encode(), "path": path, "file_name": "a.jpg", "text": text}
        for path, text in [("x/a.jpg", "1"), ("x/a.jpg", "2"), ("y/a.jpg", "3")]
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.jpg,1\nb.jpg,2\nc.jpg,3\n", "metadata.csv, line 4: `path` has no file 'c.jpg'"),
        ("a.jpg,1\nb.jpg,2\n,3\n", "line 4: `path` has no file ''"),
        ("a.jpg,1\n", "b.jpg has no row"),
    ],
)
def test_a_row_without_a_file_or_the_reverse_is_a_bad_record(bench, rows, message):
    bench.write(f"{fill(bench, 'a.jpg', 'b.jpg')}/metadata.csv", f"file_name,label\n{rows}")
    with pytest.raises(DataError, match=message):
        manifest(bench)
    assert manifest(bench, on_bad_record="skip").skipped == {"bad": 1}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        *(
            ({"file_name": name}, "leads out of")
            for name in ("../b.jpg", "x/../../b.jpg", "..\\b.jpg", "/b.jpg", "C:\\b", "s3://b/c")
        ),
        ({"filename": "a.jpg"}, "no column 'file_name'.*filename"),
        ({"file_name": "a.jpg", "path": "x"}, "has a column 'path'"),
    ],
)
def test_faulty_metadata_is_never_skipped(bench, row, message):
    bench.write("b.jpg", "outside")
    bench.write(f"{fill(bench, 'a.jpg')}/metadata.jsonl", [row])
    with pytest.raises(DataError, match=message):
        manifest(bench, on_bad_record="skip")
