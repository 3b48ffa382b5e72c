"""Which files make up each config and split of a Hub dataset, by the rules of `datasets`.

`datasets` is shown the names in one commit and nothing else. Its own loader would follow a
dataset card to local files and other hosts, prefer a local folder to the Hub, and count downloads.
"""

import dataclasses
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from glob import has_magic
from typing import Any

import fsspec
import yaml
from datasets import DownloadConfig
from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns
from datasets.load import infer_module_for_data_files_list
from datasets.packaged_modules.csv.csv import CsvConfig
from datasets.packaged_modules.json.json import JsonConfig
from datasets.packaged_modules.parquet.parquet import ParquetConfig
from datasets.packaged_modules.text.text import TextConfig
from datasets.utils.metadata import MetadataConfigs

from feedline_server.data.formats import is_media
from feedline_server.errors import DataError
from feedline_server.util.text import suggest

_PROTOCOL = "feedline-listing"
_TOP = "repo"
_ROOT = f"{_PROTOCOL}://{_TOP}"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
_ELSEWHERE = re.compile(r"^[/\\]|^\w[\w+.-]*:|::|://|(^|/)\.\.(/|$)")
_CONVERTED = re.compile(r"(?P<config>[^/]+)/(?P<split>[^/]+?)(-part\d+)?/\d+\.parquet")
"""How the Hub names the files of its conversions. Past 10,000, a split has several folders."""
_PARTIAL = "partial-"
_READABLE = {"arrow", "csv", "json", "parquet", "text", "webdataset"}
_MEDIA = {"imagefolder", "audiofolder", "videofolder"}
_METADATA = {"metadata.jsonl", "metadata.csv", "metadata.parquet"}
_NOT_ABOUT_RECORDS = {"name", "version", "description", "data_dir", "data_files"}
_ABOUT_COLUMNS = {"columns", "features", "usecols"}  # the source chooses those, and their types
_ABOUT_SPEED = {"batch_size", "block_size", "chunksize", "use_threads"}
_PARAMETERS = {
    field.name
    for builder in (CsvConfig, JsonConfig, ParquetConfig, TextConfig)
    for field in dataclasses.fields(builder)
} - (_NOT_ABOUT_RECORDS | _ABOUT_COLUMNS | _ABOUT_SPEED)


class _Names:
    """Paths, arranged as a file system describes them."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.entries: dict[str, dict[str, Any]] = {}
        self.members: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for path in paths:
            name, kind = f"{_TOP}/{path}", "file"
            while name and name not in self.entries:
                self.entries[name] = entry = {"name": name, "type": kind, "size": 0}
                name, kind = name.rpartition("/")[0], "directory"
                self.members[name].append(entry)


class _Listing(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """A file system of names without content, to match patterns in."""

    protocol = _PROTOCOL
    cachable = False

    def __init__(self, names: _Names) -> None:
        super().__init__()
        self._names = names

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        if entry := self._names.entries.get(self._strip_protocol(path)):
            return entry
        raise FileNotFoundError(path)

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        entries = self._names.members.get(self._strip_protocol(path)) or [self.info(path)]
        return [entry if detail else entry["name"] for entry in entries]


fsspec.register_implementation(_PROTOCOL, _Listing)


class Layout:
    """The configs of one commit. Answers are kept, since a commit never changes."""

    def __init__(self, repo: str, sizes: Mapping[str, int], card: str, settings: str) -> None:
        """`card` and `settings` are the texts of README.md and .huggingface.yaml."""
        self.sizes = sizes
        self._subject = f"Hub dataset {repo}"
        self._options = DownloadConfig(storage_options={_PROTOCOL: {"names": _Names(sizes)}})
        self._patterns: dict[str, dict[str, list[str]]] = {}
        self._files: dict[tuple[str, str], list[str]] = {}
        try:
            front = _FRONT_MATTER.match(card)
            keys = (front and yaml.safe_load(front[1])) or {}
            configs = MetadataConfigs.from_dataset_card_data(
                keys | (yaml.safe_load(settings) or {})
            )
            self._default = str(configs.get_default_config_name() or "") if configs else "default"
        except Exception as error:  # `datasets` checks a card only in part, and trips on the rest
            raise self._bad_card(str(error)) from None
        self._configs = {str(name): keys for name, keys in configs.items()} or _by_folder(sizes)

    def config(self, name: str | None) -> str:
        """The config of this name, or the default one."""
        if name is None and not self._default:
            raise DataError(
                f"The {self._subject} has several configs, so the source needs `config`. "
                f"{suggest('', self._configs)}"
            )
        if name is not None and name not in self._configs:
            hint = suggest(name, self._configs)
            raise DataError(f"The {self._subject} has no config {name!r}. {hint}")
        return name or self._default

    def parameters(self, config: str) -> dict[str, Any]:
        """What the card says about reading a config's files."""
        return {key: value for key, value in self._configs[config].items() if key in _PARAMETERS}

    def splits(self, config: str) -> dict[str, list[str]]:
        """The patterns of each split."""
        if config not in self._patterns:
            given = self._configs[config].get("data_files")
            try:
                patterns = (
                    get_data_patterns(self._base(config), self._options)
                    if given is None
                    else sanitize_patterns(given)
                )
            except FileNotFoundError:
                raise DataError(f"The {self._subject} has no data files. Correct `hub`.") from None
            except ValueError as error:
                raise self._bad_card(str(error)) from None
            self._patterns[config] = {str(split): each for split, each in patterns.items()}
        return self._patterns[config]

    def files(self, config: str, split: str) -> list[str]:
        if (config, split) not in self._files:
            self._files[config, split] = self._find(config, split)
        return self._files[config, split]

    def _find(self, config: str, split: str) -> list[str]:
        splits, converted = self.splits(config), self._converted(config)
        if split not in splits and split in converted:
            return converted[split]
        found = [path for pattern in splits.get(split, ()) for path in self._match(config, pattern)]
        for name, paths in converted.items():
            # `datasets` takes partial-train for train.
            is_meant = name == _PARTIAL + split or not set(paths).isdisjoint(found)
            if name.startswith(_PARTIAL) and is_meant:
                raise DataError(
                    f"In this revision of the {self._subject}, {posixpath.dirname(paths[0])} holds "
                    "only the first 5 GB of its split. To take that part, name the split "
                    f"{name!r}. For all of it, use another `revision`, or convert the data and "
                    "give it as `path`."
                )
        if split not in splits:
            hint = suggest(split, splits | converted)
            raise DataError(f"The {self._subject} has no split {split!r}. {hint}")
        return self._data_among(list(dict.fromkeys(found)), split)

    def _converted(self, config: str) -> dict[str, list[str]]:
        """A config's files by the split that their folder names, unless the card lists them."""
        keys, splits = self._configs[config], defaultdict(list)
        if keys.get("data_files") is None:
            for match in filter(None, map(_CONVERTED.fullmatch, sorted(self.sizes))):
                if keys.get("data_dir") in (None, match["config"]):
                    splits[match["split"]].append(match.string)
        return splits

    def _base(self, config: str) -> str:
        folder = self._inside(self._configs[config].get("data_dir") or ".")
        return _ROOT if folder == "." else f"{_ROOT}/{folder}"

    def _inside(self, path: object) -> str:
        if not isinstance(path, str) or _ELSEWHERE.search(posixpath.normpath(path)):
            raise self._bad_card(f"{path!r} is not a path inside the dataset")
        return posixpath.normpath(path)

    def _match(self, config: str, pattern: str) -> list[str]:
        try:
            urls = resolve_pattern(self._inside(pattern), self._base(config), None, self._options)
        except FileNotFoundError:
            if has_magic(pattern):
                return []
            raise self._bad_card(f"it lists {pattern!r}, which is not there") from None
        except ValueError as error:
            raise self._bad_card(str(error)) from None
        return sorted(url.removeprefix(f"{_ROOT}/") for url in urls)

    def _data_among(self, paths: list[str], split: str) -> list[str]:
        """Those of the commonest kind, as `datasets` chooses."""
        kind = _kind(paths)
        if kind in _MEDIA and any(map(is_media, paths)):
            return [p for p in paths if is_media(p) or posixpath.basename(p) in _METADATA]
        if kind not in _READABLE:
            raise DataError(
                f"The split {split!r} of the {self._subject} holds "
                f"{f'{kind} data' if kind else 'no file of a known format'}, and Feedline reads "
                "Parquet, Arrow, JSON, CSV, text, WebDataset, images, audio and video. Try "
                "`revision: refs/convert/parquet`, or convert the data and give it as `path`."
            )
        return [path for path in paths if _kind([path]) == kind]

    def _bad_card(self, cause: str) -> DataError:
        return DataError(
            f"The {self._subject} describes its files wrongly: {' '.join(cause.split())[:200]}. "
            "Choose another `revision`, or download the files and give them as `path`."
        )


def _by_folder(paths: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Without a card, a top folder serves as a config, as in the Hub's conversions to Parquet."""
    folders = sorted({path.partition("/")[0] for path in paths if "/" in path and path[0] != "."})
    whole: dict[str, dict[str, Any]] = {"default": {}}
    return whole | {folder: {"data_dir": folder} for folder in folders}


def _kind(paths: list[str]) -> str | None:
    """The builder that `datasets` would use. For archives it would have to look inside."""
    if any("zip" in posixpath.basename(path).lower().split(".")[1:] for path in paths):
        return "zip"
    builder: str | None = infer_module_for_data_files_list(paths)[0]
    return builder
