"""Gathering a recording's sample from many tensors, which are read by their addresses."""

import numpy as np

from ulpfreeze.kernels.cpu.intrinsics import kernel, pointer


@kernel
def gather(out: np.ndarray, addresses: np.ndarray, picks: np.ndarray) -> None:
    """Copy elements into `out`, which holds integers of the same size as the tensors' elements.

    `picks` has three rows: the tensor's index, the element's offset in that tensor's memory, and
    its position in `out`. A tensor at address 0 gives zeros.
    """
    target = pointer(np.int64(out.ctypes.data), out[0])
    for i in range(picks.shape[1]):
        address = addresses[np.uint64(picks[0, i])]
        target[picks[2, i]] = pointer(address, out[0])[picks[1, i]] if address else 0
