"""Times tensorferry on a CUDA GPU beside PyTorch and JAX, and prints Markdown tables.

Usage: gpu_bench.py PROGRAM
"""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import safetensors.torch
import torch
from measure import bench, median_seconds, print_table, rate

GIB = 1 << 30
LEAVES = 10_000


def finished(call: Callable[[], object], budget: float = 0.5) -> float:
    """The median time of a PyTorch call, until the GPU is done with it."""
    return median_seconds(lambda: (call(), torch.cuda.synchronize()), budget)


def dense(program: str) -> None:
    operations = "upload,download,download-into,copy,upload-pinned,download-pinned"
    rows = bench(program, f"u8[{GIB}]", "--device", "cuda:0", "--operation", operations)
    array = np.random.default_rng(0).integers(0, 1 << 62, GIB // 8).view(np.uint8)
    host = torch.from_numpy(array)
    pinned, gpu, target = host.pin_memory(), host.to("cuda"), host.clone()
    by_torch = {
        "upload": finished(lambda: host.to("cuda")),
        "download": finished(lambda: gpu.to("cpu")),
        "download-into": finished(lambda: target.copy_(gpu)),
        "copy": finished(gpu.clone),
        "upload-pinned": finished(lambda: gpu.copy_(pinned, non_blocking=True)),
        "download-pinned": finished(lambda: pinned.copy_(gpu, non_blocking=True)),
    }
    on_gpu = jax.device_put(array, jax.devices("gpu")[0])
    by_jax = {
        "upload": median_seconds(lambda: jax.device_put(array).block_until_ready()),
        # JAX caches an array's host value, so each download needs a new array.
        "download": median_seconds(lambda: np.asarray(on_gpu.copy())),
    }
    print_table(
        "1 GiB on cuda:0, GB/s",
        ["Operation", "tensorferry", "Raw copy", "Of raw", "PyTorch", "Times PyTorch", "JAX"],
        (
            [
                row.operation,
                rate(GIB, row.seconds),
                rate(GIB, row.limit_seconds),
                f"{row.ratio:.2f}",
                rate(GIB, by_torch[row.operation]),
                f"{by_torch[row.operation] / row.seconds:.2f}",
                rate(GIB, by_jax[row.operation]) if row.operation in by_jax else "",
            ]
            for row in rows
        ),
    )


def leaves(program: str) -> None:
    arguments = ["--leaves", str(LEAVES), "--device", "cuda:0", "--operation", "upload,download"]
    upload, download = bench(program, *arguments)
    arrays = [row.copy() for row in np.random.default_rng(0).random((LEAVES, 256), np.float32)]
    tensors = [torch.from_numpy(array) for array in arrays]
    on_gpu = [tensor.to("cuda") for tensor in tensors]
    cases = [
        ("upload", "PyTorch", finished(lambda: [t.to("cuda", non_blocking=True) for t in tensors])),
        ("upload", "JAX", median_seconds(lambda: jax.block_until_ready(jax.device_put(arrays)))),
        ("download", "PyTorch", finished(lambda: [t.to("cpu") for t in on_gpu])),
    ]
    ours = {"upload": upload.seconds, "download": download.seconds}
    print_table(
        "10,000 leaves of 1 KiB on cuda:0, ms; the peers' times include Python's",
        ["Operation", "tensorferry", "Peer", "Its time", "Times as fast"],
        (
            [way, f"{ours[way] * 1e3:.2f}", peer, f"{time * 1e3:.1f}", f"{time / ours[way]:.1f}"]
            for way, peer, time in cases
        ),
    )


def load(program: str) -> None:
    weights = {f"layer{n}": torch.rand(1024, 2560) for n in range(200)}
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.safetensors"))
        safetensors.torch.save_file(weights, path)
        (row,) = bench(program, "--file", path, "--device", "cuda:0")
        peer = finished(lambda: safetensors.torch.load_file(path, device="cuda"))
    print_table(
        "Loading 200 tensors (2.1 GB) from the page cache to cuda:0, GB/s",
        ["tensorferry, on a new device", "safetensors.torch.load_file", "Times as fast"],
        [[rate(row.bytes, row.seconds), rate(row.bytes, peer), f"{peer / row.seconds:.1f}"]],
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for section in (dense, leaves, load):
        section(sys.argv[1])
