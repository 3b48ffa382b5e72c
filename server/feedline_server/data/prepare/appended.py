"""Preparing, of the files that an append names, those that its source does not have."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from feedline_server.data.cache.manifest import ManifestFile, SourceManifest
from feedline_server.data.files.media.groups import folder_of
from feedline_server.data.formats import InputFile
from feedline_server.data.prepare.source_files import SourceFiles
from feedline_server.data.preprocess.build_shard import hash_file
from feedline_server.errors import DataError

_MOST_HASHED = 1 << 30
"""Bytes. Past that, a file's time is taken at its word, so that a comparison stays quick."""


@dataclass(frozen=True)
class KnownFiles:
    """Some manifests' files: each one's version and hash by its path, and all their contents."""

    by_path: dict[str, tuple[str | None, str | None]]
    contents: set[str]
    """Hashes and, since the first release kept none, shards."""

    @classmethod
    def of(cls, manifests: Iterable[SourceManifest], *, with_eval: bool = False) -> "KnownFiles":
        known = cls({}, set())
        for manifest in manifests:
            held = manifest.eval.files if with_eval and manifest.eval else ()
            for file in (*manifest.files, *held):
                # A file that is read in place is watched by itself.
                known.by_path[file.path] = None if file.in_place else file.version, file.hash
                known.contents.update(filter(None, (file.hash, file.shard)))
            for listed in manifest.stream.files if manifest.stream else ():
                known.by_path[listed.name] = listed.version, None
        return known

    def has_content(self, file: ManifestFile) -> bool:
        return file.hash in self.contents or file.shard in self.contents

    def shared_with(self, manifest: SourceManifest) -> list[str]:
        """Return those of a manifest's files that are known, by path or by content."""
        listed = [file.name for file in manifest.stream.files] if manifest.stream else []
        shared = [f.path for f in manifest.files if f.path in self.by_path or self.has_content(f)]
        return shared + [name for name in listed if name in self.by_path]

    def changed(self, files: Iterable[InputFile]) -> Iterator[str]:
        """Yield the files at known paths that have other content now."""
        hashed = 0
        for file in files:
            version, content = self.by_path.get(file.name, (None, None))
            if version not in (None, file.version):
                hashed += file.size
                if file.is_remote or hashed > _MOST_HASHED or not _has_hash(file, content):
                    yield file.name


def _has_hash(file: InputFile, expected: str | None) -> bool:
    try:
        return expected is not None and hash_file(file, lambda _: None).hash == expected
    except (DataError, OSError):
        return False


def prepare_unknown(
    found: SourceFiles,
    known: KnownFiles,
    prepare: Callable[[SourceFiles], dict[str, SourceManifest]],
) -> dict[str, SourceManifest]:
    """Prepare the files that are new by path and by content. None of them is for evaluation.

    A remote file's content shows only once it is prepared, so copies are left out afterwards. The
    second pass finds every shard in the cache.
    """
    _refuse_regrouped(found.files, known)
    found = _without(found, known.by_path.keys())
    manifests = prepare(found) if found.training else {}
    copies = [f.path for each in manifests.values() for f in each.files if known.has_content(f)]
    if copies:
        found = _without(found, copies)
        manifests = prepare(found) if found.training else {}
    return {name: _for_training(manifest) for name, manifest in manifests.items()}


def _refuse_regrouped(files: Iterable[InputFile], known: KnownFiles) -> None:
    """A job does not store the files of a group, so it cannot tell which in a folder are new."""
    old = set(filter(None, map(folder_of, known.by_path)))
    for group in (file for file in files if file.index):
        is_known = group.name in known.by_path and not any(known.changed([group]))
        new = str(folder_of(group.name))
        shared = [folder for folder in old if folder.startswith(new) or new.startswith(folder)]
        if shared and not is_known:
            raise DataError(
                f"the source has files from {min(shared)}, and cannot tell which of those in {new} "
                "are new. Put the new ones into a folder of their own, outside it, and append that."
            )


def _without(found: SourceFiles, paths: Iterable[str]) -> SourceFiles:
    unwanted = set(paths)
    parts = {n: [f for f in files if f.name not in unwanted] for n, files in found.training.items()}
    return replace(found, training={n: files for n, files in parts.items() if files}, evaluation={})


def _for_training(manifest: SourceManifest) -> SourceManifest:
    """What `eval_fraction` holds out is not trained on, and the evaluation set stays as it is."""
    if manifest.eval is None:
        return manifest
    skipped = manifest.skipped | {"held_out": manifest.eval.samples}
    return manifest.model_copy(update={"eval": None, "skipped": skipped})
