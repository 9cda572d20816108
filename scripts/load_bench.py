"""Times loading safetensors files from the page cache to the CPU device, beside NumPy.

Usage: load_bench.py PROGRAM FILE
"""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import Row, bench, median_seconds, print_table
from safetensors.numpy import load_file, save_file


def load(program: str, path: str) -> Row:
    return bench(program, "--file", path, "--device", "cpu:0", "--seconds", "0.5")[0]


def beside_peers(program: str, path: str) -> None:
    rounds = [
        (
            load(program, path).seconds,
            median_seconds(lambda: np.fromfile(path, np.uint8)),
            median_seconds(lambda: load_file(path)),
        )
        for _ in range(3)
    ]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    names = ["tensorferry", "numpy.fromfile", "safetensors.numpy.load_file"]
    print_table(
        f"Loading {Path(path).name}",
        ["Reader", "ms", "tensorferry's time over it"],
        ([n, f"{t * 1e3:.0f}", f"{times[0] / t:.2f}"] for n, t in zip(names, times, strict=True)),
    )


def scaling(program: str) -> None:
    rows = []
    for count, size in [(1_000, 200), (10_000, 200), (100_000, 200), (30, 10**7), (300, 10**7)]:
        tensor = np.random.default_rng(0).integers(0, 256, size, np.uint8)
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "model.safetensors"))
            save_file({f"tensor{number}": tensor for number in range(count)}, path)
            rows.append([f"{count:,}", f"{size:,}", f"{load(program, path).seconds * 1e3:.1f}"])
    print_table("Growth", ["Tensors", "Bytes in each", "ms"], rows)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    beside_peers(*sys.argv[1:])
    scaling(sys.argv[1])
