"""Taking a recording's sample from many tensors, by their addresses."""

import numpy as np

from ulpfreeze.kernels.cpu.intrinsics import kernel, pointer


@kernel
def gather(out: np.ndarray, addresses: np.ndarray, picks: np.ndarray) -> None:
    """`picks` has three rows: a tensor, an offset in its memory, and the place in `out`.

    `out` holds integers as wide as the tensors' values. A tensor at address 0 gives zeros.
    """
    target = pointer(np.int64(out.ctypes.data), out[0])
    for i in range(picks.shape[1]):
        address = addresses[np.uint64(picks[0, i])]
        target[picks[2, i]] = pointer(address, out[0])[picks[1, i]] if address else 0
