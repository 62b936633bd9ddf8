"""Moments that bitsandbytes and torchao save as codes, with a scale for each block."""

import math

import numpy as np

from ulpfreeze.support.arrays import LazyTensor, Shape, StateDict

BNB_KEYS = {"step", "state1", "state2", "qmap1", "qmap2", "absmax1", "absmax2"}
_BNB_NEST = "__bnb_optimizer_quant_state__"


def unnested(state: StateDict) -> StateDict:
    """Flatten bitsandbytes' state, which it nests one level down so that FSDP leaves it alone."""
    nested = state.get(_BNB_NEST)
    rest = {key: value for key, value in state.items() if key != _BNB_NEST}
    return rest | nested if isinstance(nested, dict) else state


def bnb_moment(state: StateDict, number: int) -> object:
    """Decode bitsandbytes' first or second moment. Small tensors keep theirs in float32."""
    codes, qmap, absmax = (state.get(f"{part}{number}") for part in ("state", "qmap", "absmax"))
    if not isinstance(codes, LazyTensor) or codes.dtype != "uint8":
        return codes
    return _decoded(codes, qmap, absmax, codes.shape)


def torchao_moment(value: object) -> object:
    """Decode a torchao moment, which is saved as the dict of a tensor subclass's attributes."""
    if not isinstance(value, dict) or not isinstance(codes := value.get("codes"), LazyTensor):
        return value
    shape = tuple(value.get("_shape") or codes.shape)
    return _decoded(codes, value.get("qmap", "none"), value.get("scale"), shape)


def _decoded(codes: LazyTensor, qmap: object, scales: object, shape: Shape) -> LazyTensor | None:
    size = math.prod(shape)
    if not (isinstance(scales, LazyTensor) and scales.size and qmap):
        return None
    if size not in (codes.size, 2 * codes.size):  # 4-bit codes are packed two to a byte
        return None
    block = -(-size // scales.size)
    if size % scales.size or block % 32:  # the last block is partial: round up to a power of two
        block = 1 << (block - 1).bit_length()

    def read() -> np.ndarray:
        values = codes.read().reshape(-1)
        if codes.size < size:
            values = np.stack([values >> 4, values & 15], axis=1).reshape(-1)
        if isinstance(qmap, LazyTensor):
            values = qmap.read().take(values, mode="clip")
        return (values * scales.read().repeat(block)[:size]).reshape(shape)

    return LazyTensor(shape, "float32", read)
