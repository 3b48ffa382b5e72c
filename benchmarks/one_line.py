"""python -m benchmarks.one_line: from `import feedline` to the first batch of `feedline.load`."""

import statistics
import subprocess
import sys
import tempfile

ROUNDS = 5
ROWS = '[{"text": f"Row {n} is a short one.", "label": n % 3} for n in range(100_000)]'
DATA = {
    "a list of dicts": f"data = {ROWS}",
    "a Dataset": f"import datasets; data = datasets.Dataset.from_list({ROWS})",
    "a shuffled Dataset": f"import datasets; data = datasets.Dataset.from_list({ROWS}).shuffle(0)",
}
TIMED = """
import time
started = time.perf_counter()
import feedline
with feedline.load(data, batch_size=8, format="numpy") as loader:
    next(loader)
    print(time.perf_counter() - started)
"""


def first_and_next(setup):
    """The seconds in two new processes, of which the first has an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", setup + TIMED]
        return [float(subprocess.check_output(command, cwd=folder)) for _ in range(2)]


def main():
    for name, setup in DATA.items():
        times = zip(*(first_and_next(setup) for _ in range(ROUNDS)), strict=True)
        first, again = map(statistics.median, times)
        print(f"100,000 rows as {name}: {first:.2f} s, and {again:.2f} s the next time")


if __name__ == "__main__":
    main()
