"""Writes tiny.safetensors beside this file. It needs numpy, ml_dtypes and safetensors."""

from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file


def ramp(*dims: int) -> np.ndarray:
    """The numbers 0, 1, 2... in row-major order, so that a misplaced element shows."""
    return np.arange(np.prod(dims)).reshape(dims)


def main() -> None:
    tensors = {
        "embedding.weight": (ramp(24, 16) / 8).astype(np.float32),
        "conv.weight": (ramp(4, 3, 3, 3) / 4).astype(np.float16),
        "attention.weight": (ramp(16, 16) - 128).astype(ml_dtypes.bfloat16),
        "attention.mask": np.tri(8, dtype=np.bool_),
        "head.weight": (ramp(10, 16) - 80).astype(np.int8),
        "head.scale": (ramp(10) / 3).astype(np.float64),
        "step": np.array(1000, dtype=np.int64),
    }
    metadata = {"description": "A sample for tensorferry: counting numbers, not a trained model"}
    save_file(tensors, Path(__file__).with_name("tiny.safetensors"), metadata)


if __name__ == "__main__":
    main()
