"""Checks that Python reads back what `tensorferry copy` writes, for every type and .npy variant.

Usage: python scripts/check_formats.py PROGRAM [--via DEVICES]
It needs the numpy and safetensors packages.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

FIXTURES = Path(__file__).resolve().parent.parent / "checkpoint" / "tests" / "fixtures"
LAYOUTS = [[], ["--layout", "column-major"]]


def describe(values: NDArray[Any]) -> object:
    """Compares by bits, so that NaNs count, and whatever the order of bytes or dimensions."""
    if values.dtype.byteorder == ">":
        values = values.byteswap().view(values.dtype.newbyteorder("<"))
    return values.dtype.str, values.shape, values.tobytes(order="C")


def contents(path: Path) -> object:
    if path.suffix == ".npy":
        return describe(np.load(path))
    with safetensors.safe_open(path, framework="numpy") as file:
        metadata = file.metadata()
    return metadata, dict(safetensors.deserialize(path.read_bytes()))


def copy(command: list[str], source: Path, output: Path) -> str | None:
    """Returns what went wrong, if anything did."""
    output.unlink(missing_ok=True)
    run = subprocess.run(
        [*command, str(source), str(output)],
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    if run.returncode != 0:
        return f"exit status {run.returncode}: {run.stderr.strip()}"
    if source.suffix == output.suffix:
        found = contents(output)
    else:
        found = describe(safetensors.numpy.load_file(output)[source.stem])
    return None if found == contents(source) else "Python reads other values"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the tensorferry program")
    parser.add_argument("--via", default="cpu:0", help="the devices to pass through")
    arguments = parser.parse_args()

    tensors, arrays = sorted(FIXTURES.glob("*.safetensors")), sorted(FIXTURES.glob("npy/*.npy"))
    if not tensors or not arrays:
        sys.exit(f"no files to copy in {FIXTURES}")
    cases = [(path, path.suffix, layout) for path in tensors + arrays for layout in LAYOUTS]
    # safetensors has no complex128.
    cases += [(path, ".safetensors", []) for path in arrays if not path.name.startswith("c16")]

    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        for source, suffix, layout in cases:
            command = [str(arguments.program.resolve()), "copy", "--via", arguments.via, *layout]
            if fault := copy(command, source, Path(folder) / f"out{suffix}"):
                failures += 1
                print(f"FAILED {source.name} to {suffix} {' '.join(layout)}: {fault}")
    print(f"{len(cases) - failures} of {len(cases)} copies read back unchanged")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
