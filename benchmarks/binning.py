"""How full and how fast `binpack` is: `python -m benchmarks.binning GSM8K.jsonl`."""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from feedline_server.data import SEGMENT, Cache, PathResolver, Preparer, TokenDataset, open_dataset
from feedline_server.data.packing.segments import PackingConfig, arrange
from feedline_server.spec.modes import MODES
from feedline_server.spec.samples import SampleSpec
from feedline_server.spec.source import SourceSpec

SEQ_LEN = 2048
DOCUMENTS = 1_000_000


def prepared_lengths(path: Path) -> NDArray[np.int32]:
    """Prepare the file as a job would, print its fill, and give its documents' lengths."""
    sample_spec = SampleSpec(mode="binpack", seq_len=SEQ_LEN, tokenizer="openai-community/gpt2")
    sources = {"math": SourceSpec(path=str(path), text="{question}\n{answer}")}
    with tempfile.TemporaryDirectory() as folder:
        cache = Cache(Path(folder))
        with closing(Preparer(cache)) as preparer:
            batch_schema, manifests = preparer.prepare_job(
                sample_spec, sources, PathResolver(Path()), lambda _: None
            )
        manifest = manifests["math"]
        samples = open_dataset(cache, batch_schema, manifest)
        assert isinstance(samples, TokenDataset)
        lengths: NDArray[np.int32] = samples.rows(np.arange(manifest.samples)).segments["length"]
        print(
            f"{path.name}: {len(lengths):,} documents "
            f"in {manifest.samples:,} packs, "
            f"{manifest.tokens / (manifest.samples * SEQ_LEN):.2%} full "
            f"(no fewer than {-(-manifest.tokens // SEQ_LEN):,} can hold them)"
        )
        return lengths


def time_binning(name: str, lengths: NDArray[np.integer]) -> None:
    """Print how long documents of these lengths take to bin, and how full the bins are."""
    pieces = np.zeros(len(lengths), SEGMENT)
    pieces["length"] = lengths
    started = time.perf_counter()
    packs = sum(
        len(firsts) for _, _, firsts in arrange(pieces, PackingConfig(MODES["binpack"], (SEQ_LEN,)))
    )
    seconds = time.perf_counter() - started
    fill = lengths.sum() / (packs * SEQ_LEN)
    print(f"{len(lengths):,} documents, {name}: {seconds:.1f} s, {fill:.2%} full")


def main() -> None:
    """Measure the file, then a million documents from each of three spreads of length."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="JSON Lines with `question` and `answer`")
    lengths = prepared_lengths(parser.parse_args().path)
    random = np.random.default_rng(0)
    time_binning("lengths as in the file", random.choice(lengths, DOCUMENTS))
    time_binning("uniform lengths", random.integers(1, SEQ_LEN + 1, DOCUMENTS))
    long_tail = random.lognormal(6, 1, DOCUMENTS).clip(1, SEQ_LEN)
    time_binning("log-normal lengths", long_tail.astype(np.int64))


if __name__ == "__main__":
    main()
