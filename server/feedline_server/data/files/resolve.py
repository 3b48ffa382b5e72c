"""From the paths of a spec to the files that they name, within the roots allowed."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from feedline_server.data.cache.manifest import StreamedFile
from feedline_server.data.files import folders, hub, urls
from feedline_server.data.files.listing import Listing
from feedline_server.data.files.media.groups import grouped
from feedline_server.data.formats import InputFile, hf_disk, stem_of
from feedline_server.data.formats.token_files import IN_PLACE
from feedline_server.data.formats.token_files.companions import with_companions
from feedline_server.data.preprocess.transform import Transform
from feedline_server.data.preprocess.value_list import hash_list
from feedline_server.errors import DataError, Forbidden, file_changed_error
from feedline_server.spec.conditions import NotInFile
from feedline_server.spec.samples import SampleSpec
from feedline_server.spec.source import SourceSpec

Parts = dict[str, list[InputFile]]
"""Files by the name of the part that `expand` makes of them; "" if it makes none."""

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_TABLES = {"csv", "tsv", "files"}  # which may have a metadata.csv
_TEXTS = {*_TABLES, "json", "jsonl", "text"}
_FORMATS_OF_KEY = {
    "text_unit": {"text"},
    "delimiter": _TABLES,
    "header": _TABLES,
    "quoting": _TABLES,
    "encoding": {*_TEXTS, "webdataset"},
    "skip_lines": _TEXTS,
    "split_on": {"bin", "npy"},
    "in_place": set(IN_PLACE),
}


@dataclass(frozen=True)
class PathResolver:
    """Finds the files that a source names, and refuses those that the sender may not read.

    `base` is where relative paths start, `roots` are the folders and URL prefixes that may be read
    (None: any), and `modules` those that a `transform` may come from. Links are resolved before
    they are checked. It is immutable, and its methods block on the file system and the network.
    """

    base: Path
    roots: tuple[Path | str, ...] | None = None
    modules: tuple[str, ...] = ()
    partial_listing: bool = False
    """Whether to list only as much of a URL as a few requests tell."""

    @classmethod
    def within(cls, given: Iterable[Path | str], modules: Iterable[str] = ()) -> "PathResolver":
        """Access to these data roots alone. Relative paths start at the first that is a folder."""
        roots = tuple(map(_root, map(str, given)))
        base = next((root for root in roots if isinstance(root, Path)), Path.cwd())
        return cls(base, roots, tuple(modules))

    def check(self, spec: SourceSpec) -> None:
        """Raise unless what the spec names is allowed and exists. Reads no data."""
        replace(self, partial_listing=True).both_sides(spec)
        for condition in spec.value_lists.values():
            self._list_file(condition)

    def files(self, spec: SourceSpec) -> list[InputFile]:
        """The spec's files, each once: its paths in the order given, each sorted by name."""
        return [file for files in self.parts(spec).values() for file in files]

    def eval_files(self, spec: SourceSpec) -> list[InputFile]:
        """The files of `eval_path` and `eval_split`."""
        return [file for files in self._eval_parts(spec).values() for file in files]

    def both_sides(self, spec: SourceSpec) -> tuple[Parts, Parts]:
        """The files to train on and those to evaluate on. None may be among both."""
        training = self.parts(spec)
        files = [file for part in training.values() for file in part]
        if spec.hub:  # the same commit, even if the branch moves meanwhile
            spec = spec.model_copy(update={"revision": hub.commit_of(files[0].name)})
        evaluation = self._eval_parts(spec)
        trained = set(map(_identity, _single(files))) if evaluation else set()
        for file in _single(file for part in evaluation.values() for file in part):
            if _identity(file) in trained:
                raise DataError(
                    f"{file.name} is both trained and evaluated on. Name another split with "
                    "`eval_split` or other files with `eval_path`, or use `eval_fraction`."
                )
        return training, evaluation

    def _eval_parts(self, spec: SourceSpec) -> Parts:
        """`split` applies to `eval_path` only if that is a DatasetDict."""
        if spec.eval_path is None and spec.eval_split is None:
            return {}
        own = spec.evaluation
        if not (own.hub or self._splits(own)):
            if spec.eval_split:
                raise DataError(
                    f"`eval_split` picks from a saved DatasetDict or a `hub` dataset, and "
                    f"{own.path} is neither. Name the files to evaluate on with `eval_path`."
                )
            own = own.model_copy(update={"split": None})
        return (
            self.parts(own) if own.expand in ("file", "split") else {"": self._find(own, own.split)}
        )

    @folders.explaining_access()
    def pin_lists(self, spec: SourceSpec) -> SourceSpec:
        """Return the spec with the full path and the hash of each `not_in_file`."""
        where = dict(spec.where or {})
        for name, condition in spec.value_lists.items():
            file = self._list_file(condition)
            where[name] = pinned = NotInFile(not_in_file=file.name, hash=hash_list(file.path))
            if condition.hash not in (None, pinned.hash):
                raise file_changed_error(file.name)
        return spec.model_copy(update={"where": where or spec.where})

    @folders.explaining_access()
    def _list_file(self, condition: NotInFile) -> InputFile:
        if urls.is_url(condition.not_in_file):
            raise DataError("`not_in_file` takes a local file, not a URL. Download it.")
        if not self._local.confine(path := self._local.absolute(condition.not_in_file)).is_file():
            folders.refuse_dangling(path)
            raise DataError(f"{path} is not a file. Put it there, or correct `not_in_file`.")
        return self._local.file(path, "text")

    def parts(self, spec: SourceSpec) -> Parts:
        """The files of each part that `expand` makes by file or split; else of the one part ""."""
        self.check_transform(spec.transform)
        # First, since later messages repeat the paths, and one may hold a password.
        links = [urls.confine(p, self._url_roots) for p in spec.paths if urls.is_url(p)]
        if spec.expand == "split":
            if spec.hub:
                listed = hub.list_splits(spec, hurried=self.partial_listing)
                return {split: self._grouped(files, spec) for split, files in listed.items()}
            if not (splits := self._splits(spec)):
                raise DataError(
                    f"`expand: split` needs a saved DatasetDict, and {spec.path} is not one."
                )
            return {split: self._find(spec, split) for split in splits}
        files = self._find(spec, spec.split)
        if links and self.partial_listing:
            return {"": files}
        _check_keys(spec, files)
        return _by_file(files) if spec.expand == "file" else {"": files}

    @folders.explaining_access()
    def revisit(self, listed: StreamedFile) -> InputFile:
        """A file that was listed earlier, provided that it is still allowed and still the same.

        Whether a remote one is the same shows when it is downloaded.
        """
        companions = tuple(map(self.revisit, listed.companions))
        if urls.is_url(name := listed.name):
            if not name.startswith(hub.PREFIX):
                urls.confine(name, self._url_roots)
            known = listed.format, listed.size, listed.version
            return InputFile(
                name, Path(Path(name).name), *known, roots=self._url_roots, companions=companions
            )
        if not self._local.confine(path := Path(listed.name)).is_file():
            raise file_changed_error(listed.name, "has vanished")
        file = self._local.file(path, listed.format)
        if (file.size, file.version) != (listed.size, listed.version):
            raise file_changed_error(listed.name)
        return replace(file, companions=companions)

    @folders.explaining_access()
    def local_file(self, path: Path, given_format: str | None) -> InputFile | None:
        """Return the local input file at a path, if there is one."""
        if not self._local.confine(path).is_file():
            return None
        return with_companions([self._local.file(path, given_format)], self._companion)[0]

    def check_transform(self, transform: str | None) -> None:
        """Raise unless the transform is allowed and exists."""
        if transform is None:
            return
        module = transform.partition(":")[0]
        if not any(f"{module}.".startswith(f"{allowed}.") for allowed in self.modules):
            raise Forbidden(
                f"`transform` would run code from {module!r}. To allow that, start with "
                f"--allow-import {module}."
            )
        Transform.find(transform)

    @property
    def _local(self) -> folders.LocalListing:
        return folders.LocalListing(self.base, self.roots)

    @property
    def _url_roots(self) -> urls.Roots:
        if self.roots is None:
            return None
        return tuple(root for root in self.roots if isinstance(root, str))

    @folders.explaining_access()
    def _splits(self, spec: SourceSpec) -> list[str] | None:
        matches = [m for p in spec.paths if not urls.is_url(p) for m in self._local.matches(p)]
        lists = [hf_disk.splits(match, self._local.confine) for match in matches]
        return list(dict.fromkeys(split for each in lists for split in each or ())) or None

    def _find(self, spec: SourceSpec, split: str | None) -> list[InputFile]:
        if spec.hub:
            return self._grouped(hub.list_files(spec, hurried=self.partial_listing), spec)
        found = [
            replace(file, pattern=path)
            for path in spec.paths
            for file in folders.without_leftovers(self._named(path, split, spec.format))
        ]
        return self._grouped(list({file.name: file for file in found}.values()), spec)

    def _grouped(self, files: list[InputFile], spec: SourceSpec) -> list[InputFile]:
        """Groups need the whole listing, and the content of any metadata."""
        if self.partial_listing or all(file.format != "files" for file in files):
            return files
        if spec.hub:
            return grouped(files, spec, {"": hub.root_of(files[0])})
        full = {p: urls.parse(p) if urls.is_url(p) else self._local.absolute(p) for p in spec.paths}
        return grouped(files, spec, {pattern: str(each) for pattern, each in full.items()})

    def relist(self, spec: SourceSpec, example: str) -> dict[str, InputFile]:
        """The spec's files by name. On the Hub, as in the commit of a file listed earlier."""
        if spec.hub and example.startswith(hub.PREFIX):  # The branch may have moved.
            spec = spec.model_copy(update={"revision": hub.commit_of(example)})
        return {file.name: file for file in self.files(spec) + self.eval_files(spec)}

    def _named(self, pattern: str, split: str | None, given_format: str | None) -> list[InputFile]:
        if urls.is_url(pattern):
            if split is not None:
                raise DataError("`split` does not apply to a URL. Name the split's files instead.")
            listing = Listing(self._url_roots, given_format, self.partial_listing)
            is_prefix = given_format == "megatron" and listing.find(f"{pattern}.idx")
            files = listing.files(f"{pattern}.idx" if is_prefix else pattern)
            return with_companions(files, listing.find)
        index = f"{self._local.absolute(pattern)}.idx"
        is_bare = os.path.lexists(index) and not os.path.lexists(index.removesuffix(".idx"))
        files = self._local.files(index if is_bare else pattern, split, given_format)
        return with_companions(files, self._companion)

    @folders.explaining_access()
    def _companion(self, name: str) -> InputFile | None:
        return self._local.file(Path(name), "bin") if os.path.lexists(name) else None

    @folders.explaining_access()
    def tokenizer(self, name: str) -> Path | str:
        """The file or folder of a local tokenizer, or else its name on the Hub."""
        path = self._local.absolute(name)
        if _HUB_NAME.fullmatch(name) and not name.endswith(".json") and not path.exists():
            if Path(name).exists():  # transformers would prefer it to the Hub
                return self.tokenizer(str(Path(name).absolute()))
            return name
        self._local.confine(path)
        if not path.exists():
            raise DataError(f"Tokenizer {path} does not exist. Give a Hub name, folder or file.")
        if path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").exists():
            path = path.parent
        for member in (path, *path.glob("*"), *path.glob("additional_chat_templates/*")):
            self._local.confine(member)
        return path

    def chat_settings(self, spec: SampleSpec) -> dict[str, Any]:
        """Return the text of a job's own chat template and its switches, where it has them."""
        settings: dict[str, Any] = {}
        if spec.template_args:
            settings["template_args"] = spec.template_args
        if spec.chat_template:
            path = self._local.absolute(spec.chat_template)
            try:
                settings["chat_template"] = self._local.confine(path).read_text("utf-8-sig")
            except (OSError, ValueError) as error:
                raise DataError(
                    f"Cannot read the `chat_template` {path} ({error}). Give a Jinja file in UTF-8."
                ) from error
        return settings


def _root(given: str) -> Path | str:
    if urls.is_url(given):
        try:
            return str(urls.parse(given))
        except DataError as error:
            raise DataError(f"--data-root: {error}") from None
    if not Path(given).is_dir():
        raise DataError(f"The data root {given} is not a folder. Correct --data-root.")
    return Path(given).resolve()


def _single(files: Iterable[InputFile]) -> Iterator[InputFile]:
    """The files, with those of a group in its place."""
    return (each for file in files for each in (file.members if file.index else [file]))


def _identity(file: InputFile) -> object:
    return file.name if file.is_remote else file.path


def _check_keys(spec: SourceSpec, files: list[InputFile]) -> None:
    for key, formats in _FORMATS_OF_KEY.items():
        given = getattr(spec, key) != SourceSpec.model_fields[key].default
        if given and formats.isdisjoint(file.format for file in files):
            raise DataError(
                f"`{key}` is for {', '.join(sorted(formats - {'files'}))} files, and "
                f"{spec.path or spec.hub} has none. Remove it, or set `format`."
            )


def _by_file(files: list[InputFile]) -> dict[str, list[InputFile]]:
    """Parts are named by path below the folder that all share, without suffixes if that will do."""
    paths = [Path("/", os.path.normpath(file.name)) for file in files]
    shared = os.path.commonpath([path.parent for path in paths])
    names = [str(stem_of(path).relative_to(shared)) for path in paths]
    if len(set(names)) < len(names):
        names = [str(path.relative_to(shared)) for path in paths]
    return {name: [file] for name, file in zip(names, files, strict=True)}
