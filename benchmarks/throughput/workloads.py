"""The data that is read: always three sources at 0.6, 0.3 and 0.1, shuffled."""

import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.support import wait_until
from tests.support.service import Service

SEQ_LEN = 2048
END_ID = 50_257
SHARES = 0.6, 0.3, 0.1
ROW_BYTES, BLOB_BYTES = 1000, 100_000
PACK = {"mode": "pack", "seq_len": SEQ_LEN}


@dataclass
class Workloads:
    """Each is written when it is first asked for. A `scale` below 1 is for a quick trial."""

    folder: Path
    store: str
    scale: float = 1.0

    @cached_property
    def tokens(self) -> list[Path]:
        """Workload T: 100 M uint16 tokens."""
        return self.token_files("t", [100e6 * share for share in SHARES])

    @cached_property
    def documents(self) -> list[Path]:
        """As many bytes of real text: the standard library's paragraphs, over and over."""
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        paragraphs = [p for m in modules for p in m.read_text("utf-8").split("\n\n") if p]
        mean, texts = sum(map(len, paragraphs)) / len(paragraphs), cycle(paragraphs)
        return self._tables("d", 100e6 / mean, lambda rows: [next(texts) for _ in range(rows)])

    @cached_property
    def token_documents(self) -> list[Path]:
        """As many tokens, where `END_ID` ends a document after 500 on average."""
        files = self.token_files("e", [100e6 * share for share in SHARES])
        for seed, file in enumerate(files):
            ids = np.load(file, mmap_mode="r+")
            ids[np.random.default_rng(seed).integers(len(ids), size=len(ids) // 500)] = END_ID
        return files

    @cached_property
    def code(self) -> list[Path]:
        """As many tokens, in documents as long as the standard library's files at 3 bytes each."""
        modules = Path(sysconfig.get_path("stdlib")).rglob("*.py")
        lengths = sorted(
            m.stat().st_size // 3 + 1 for m in modules if "site-packages" not in m.parts
        )
        files = self.token_files("c", [100e6 * share for share in SHARES])
        for seed, file in enumerate(files):
            ids = np.load(file, mmap_mode="r+")
            ends = np.cumsum(np.random.default_rng(seed).choice(lengths, len(ids) // 500))
            ids[ends[ends <= len(ids)] - 1] = END_ID
        return files

    @cached_property
    def rows(self) -> list[Path]:
        """Workload R: 300,000 rows of 1 KB of text."""

        def texts(rows: int) -> pa.Array:
            letters = np.random.default_rng(rows).integers(97, 123, (rows, ROW_BYTES), np.uint8)
            return pa.array([row.tobytes().decode() for row in letters])

        return self._tables("r", 300_000, texts)

    @cached_property
    def blobs(self) -> list[Path]:
        """3,000 rows of 100 KB of binary."""
        chance = np.random.default_rng(0)
        return self._tables("b", 3000, lambda rows: [chance.bytes(BLOB_BYTES) for _ in range(rows)])

    @cached_property
    def photos(self) -> list[Path]:
        """Folders of 1,000 JPEGs in all, as large as ImageNet's: 500 by 375, and about 100 KB."""
        chance = np.random.default_rng(0)
        grain = chance.integers(-23, 24, (375, 500, 3))
        folders = [self.folder / f"p{number}" for number in range(len(SHARES))]
        for folder, share in zip(folders, SHARES, strict=True):
            folder.mkdir()
            for number in range(max(1, int(1000 * share * self.scale))):
                colours = Image.fromarray(chance.integers(20, 236, (24, 32, 3), np.uint8))
                pixels = np.asarray(colours.resize((500, 375))) + np.roll(grain, number, 1)
                image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
                image.save(folder / f"{number}.jpg", quality=92)
        return folders

    def token_files(self, name: str, sizes: list[float]) -> list[Path]:
        """Write a file of random ids for each size."""
        files = [self.folder / f"{name}{number}.npy" for number in range(len(sizes))]
        for seed, (file, size) in enumerate(zip(files, sizes, strict=True)):
            count = max(1, int(size * self.scale) // SEQ_LEN) * SEQ_LEN
            np.save(file, np.random.default_rng(seed).integers(END_ID, size=count, dtype="u2"))
        return files

    @contextmanager
    def server(self) -> Iterator[Service]:
        """Run a server as users do: its own process, Redis, and default settings."""
        with Service(self.folder, "--store", self.store) as server:
            yield server
            for job in server.rest("GET", "/v1/jobs").json():
                server.rest("DELETE", f"/v1/jobs/{job['name']}")

    def _tables(self, name: str, rows: float, make: Any) -> list[Path]:
        files = [self.folder / f"{name}{number}.parquet" for number in range(len(SHARES))]
        for file, share in zip(files, SHARES, strict=True):
            table = pa.table({"text": make(int(rows * share * self.scale))})
            pq.write_table(table, file, compression="none", row_group_size=10_000)
        return files


def submit(server: Service, files: list[Path], batch_size: int, each: Any = (), **keys: Any) -> str:
    """Make a job of these files, and return its name once it is ready.

    `each` has further keys for every source, and `keys` are the job's.
    """
    weights = SHARES if len(files) == len(SHARES) else range(len(files), 2 * len(files))
    sources = {
        f.stem: dict(each, path=f.name, weight=w) for f, w in zip(files, weights, strict=True)
    }
    spec = server.spec(sources=sources, batch_size=batch_size, **keys)
    server.rest("POST", "/v1/jobs", spec, timeout=60).raise_for_status()
    name: str = spec["name"]
    wait_until(lambda: server.status(name)["state"] != "preparing", "the preparation", 600)
    if error := server.status(name)["error"]:
        raise RuntimeError(error)
    return name
