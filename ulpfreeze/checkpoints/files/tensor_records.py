"""Reads the arguments that `torch.save` pickles for a plain tensor in one step.

They are about 30 opcodes, and most of a checkpoint's pickle. Anything that is laid out otherwise
is left to the unpickler.
"""

import functools
import io
import re
from collections.abc import Callable
from typing import Any

# Pickle's opcodes with their arguments: get from the memo, put in it, and an integer of 0 or more.
_GET, _PUT, _INT = rb"(?:h.|j....)", rb"(?:q.|r....)", rb"(?:K.|M..|J...[\0-\x7f])"
_OPCODES = {
    b"get": _GET,
    b"put": _PUT,
    b"int": _INT,
    b"ints": rb"(?:\)|%b\x85|%b{2}\x86|%b{3}\x87|\(%b{4,8}t)" % ((_INT,) * 4),
    b"cuda": rb"X(?:\x06\0\0\0cuda:[0-9]|\x07\0\0\0cuda:[0-9]{2})",
}
_RECORD = re.compile(
    (
        # The storage: "storage", its class, its key, its device and its size.
        rb"\((%(get)b)(%(get)b)X(.)\0\0\0([0-9]+)(%(put)b)(?:%(get)b|%(cuda)b%(put)b)%(int)b"
        rb"t%(put)bQ"
        # The offset, the shape and the strides.
        rb"(%(int)b)(%(ints)b)%(put)b?(%(ints)b)%(put)b?"
        # Whether it requires a gradient, and its hooks.
        rb"[\x88\x89]%(get)b\)R%(put)bt%(put)b"
    )
    % _OPCODES,
    re.DOTALL,
)


class TensorRecords:
    """A pickle in protocol 2. `storage` stands in for its persistent ids."""

    def __init__(self, pickled: bytes, storage: Callable[..., Any]) -> None:
        self._pickled, self._storage = pickled, storage
        self.file = io.BytesIO(pickled)

    def arguments(self, memo: dict[int, Any]) -> tuple[Any, ...] | None:
        """The unpickler's `Shortcut`. Return a tensor's storage, offset, shape and strides."""
        if not (record := _RECORD.match(self._pickled, self.file.tell())):
            return None
        tag, kind, length, key, put_key, offset, shape, strides = record.groups()
        if length[0] != len(key):
            return None
        self.file.seek(record.end())
        # Of the record's memo entries only the key is used again, by a tensor that is tied to it.
        key = memo[int.from_bytes(put_key[1:], "little")] = key.decode()
        storage = self._storage(memo[_argument(tag)], memo[_argument(kind)], key)
        return storage, _argument(offset), _integers(shape), _integers(strides)


@functools.lru_cache(256)
def _argument(opcode: bytes) -> int:
    return int.from_bytes(opcode[1:], "little")


@functools.lru_cache(256)  # layers repeat their shapes
def _integers(opcodes: bytes) -> tuple[int, ...]:
    return tuple(map(_argument, re.findall(_INT, opcodes, re.DOTALL)))
