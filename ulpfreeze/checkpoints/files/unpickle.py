"""Read a pickle as data. Nothing that it names is imported or called."""

import pickle
import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.files import MAX_DEPTH, check_depth, too_deep

Builders = Mapping[str, Callable[..., Any]]
# Called after each mark, with the pickle's memo. It either reads on to the end of the tuple that
# the mark opens and returns that tuple, or reads nothing and returns None.
Shortcut = Callable[[dict[int, Any]], tuple[Any, ...] | None]
_MAX_TUPLE = 1_000_000  # items in a tuple and its nested tuples, all of which hashing visits


@dataclass(frozen=True)
class Name:
    """A class or function that the pickle mentions."""

    name: str


class StandIn(StateDict):
    """A placeholder for a pickled object: its class name, arguments, and attributes as items."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, name: str, args: tuple[Any, ...]) -> None:
        self.name, self.args = name, args
        self.state: Any = None
        self.elements: list[Any] = []

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def extend(self, elements: list[Any]) -> None:
        self.elements.extend(elements)

    def append(self, element: Any) -> None:
        self.elements.append(element)

    add = append


def _numpy_scalar(dtype: StandIn, data: Any) -> Any:
    if not (isinstance(data, bytes) and re.fullmatch("[fiub][1248]", dtype.args[0])):
        return None
    return np.frombuffer(data, (">" if dtype.state[1] == ">" else "<") + dtype.args[0]).item()


_BUILDERS: Builders = {
    "collections.OrderedDict": lambda pairs=(): dict(pairs),
    "collections.Counter": lambda counts=(): dict(counts),
    "collections.defaultdict": lambda *_: {},
    "_codecs.encode": lambda text, *_: text.encode("latin-1"),
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
    "torch.Size": lambda sizes: tuple(n for n in sizes if type(n) is int),
}


# This is the pure-Python unpickler: the C one always calls what it builds, and takes no limits.
class _Reader(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    metastack: list[Any]
    memo: dict[int, Any]
    proto: int
    read: Callable[[int], bytes]

    def __init__(
        self, path: Path, file: Any, builders: Builders, shortcut: Shortcut | None
    ) -> None:
        super().__init__(file, encoding="latin-1")
        self.path, self.builders = path, {**_BUILDERS, **builders}
        self.shortcut = shortcut
        self.tuples: dict[int, tuple[int, int, Any]] = {}

    def find_class(self, module: str, name: str) -> Name:
        return Name(f"{module}.{name}")

    def get_extension(self, code: int) -> None:
        self.stack.append(Name(f"extension {code}"))

    def persistent_load(self, key: Any) -> Any:
        return self.builders["persistent"](*key)

    def make(self, maker: Any, args: Any) -> Any:
        name = maker.name if isinstance(maker, Name | StandIn) else ""
        if name == "torch._tensor._rebuild_from_type_v2" and args[0] != maker:
            made = self.make(args[0], args[2])
            if isinstance(made, StandIn) and isinstance(args[3], dict):  # a subclass's own tensors
                made.update(args[3])
            return made
        if name in self.builders:
            return self.builders[name](*args)
        return StandIn(name, args if isinstance(args, tuple) else ())

    def _instantiate(self, maker: Any, args: Any) -> None:
        self.stack.append(self.make(maker, tuple(args)))

    def call(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = self.make(self.stack[-1], args)

    def call_with_keywords(self) -> None:
        self.stack.pop()
        self.call()

    def build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, StandIn):
            target.state = state
            has_slots = isinstance(state, tuple) and len(state) == 2  # (__dict__, __slots__)
            candidates = state if has_slots else (state,)
            for attributes in candidates:
                if isinstance(attributes, dict):
                    target.update(attributes)

    def mark(self) -> None:
        if len(self.metastack) > 4 * MAX_DEPTH:  # an object opens a few marks for each level
            raise too_deep(self.path)
        # Later protocols read ahead in frames, so the file's position is not the reader's.
        if self.shortcut and self.proto == 2 and (whole := self.shortcut(self.memo)):
            self.stack.append(whole)
        else:
            self.load_mark()  # type: ignore[attr-defined]

    def byte_array(self) -> None:
        self.stack.append(self.read(struct.unpack("<Q", self.read(8))[0]))

    def measure(self) -> None:
        """Check a new tuple's depth and size at once, since hashing it recurses without limit."""
        top = self.stack[-1]
        inner = [self.tuples.get(id(x), (1, len(x))) for x in top if type(x) is tuple]
        if inner:
            depth, size = 1 + max(x[0] for x in inner), len(top) + sum(x[1] for x in inner)
            if depth > MAX_DEPTH or size > _MAX_TUPLE:
                raise too_deep(self.path)
            self.tuples[id(top)] = depth, size, top


def _measured(load: Callable[[Any], None]) -> Callable[[_Reader], None]:
    def load_and_measure(reader: _Reader) -> None:
        load(reader)
        reader.measure()

    return load_and_measure


_Reader.dispatch[pickle.REDUCE[0]] = _Reader.dispatch[pickle.NEWOBJ[0]] = _Reader.call
_Reader.dispatch[pickle.NEWOBJ_EX[0]] = _Reader.call_with_keywords
_Reader.dispatch[pickle.BUILD[0]] = _Reader.build
_Reader.dispatch[pickle.MARK[0]] = _Reader.mark
_Reader.dispatch[pickle.BYTEARRAY8[0]] = _Reader.byte_array
for (_opcode,) in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3):
    _Reader.dispatch[_opcode] = _measured(_Reader.dispatch[_opcode])


def unpickle(
    path: Path, file: Any, builders: Builders | None = None, shortcut: Shortcut | None = None
) -> Any:
    """Read the next pickle in `file`. `builders` replace the functions that it may name."""
    value = _Reader(path, file, builders or {}, shortcut).load()
    check_depth(path, value)
    return value


def enum_value(value: object) -> object:
    """Return a pickled enum member's value, and anything else unchanged."""
    if not (isinstance(value, StandIn) and value.args):
        return value
    # Early releases of Python 3.11 save the name. For Trainer's enums, that is the value in
    # capitals.
    return str(value.args[-1]).lower() if value.name.endswith(".getattr") else value.args[-1]
