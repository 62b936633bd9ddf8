"""A model on the Hugging Face Hub: from the local cache, or as samples read by range requests."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

import numpy as np

from ulpfreeze.checkpoints.checkpoint import RawCheckpoint
from ulpfreeze.checkpoints.files import METADATA, safetensors_in
from ulpfreeze.checkpoints.files.tensor import Block, Extent, bits_dtype, shard_path
from ulpfreeze.checkpoints.layouts import dicts, folder, read_file
from ulpfreeze.errors import InputError
from ulpfreeze.stream.sampler import BLOCK, stratified
from ulpfreeze.support.arrays import FLOATS, LazyTensor, StateDict
from ulpfreeze.support.files import as_input_error, check_header, read_json

_STEMS = ("model", *(stem for stem in folder.STEMS if stem != "model"))
_NAMES = [
    f"{s}{end}{i}" for end in (".safetensors", ".bin") for s in _STEMS for i in ("", ".index.json")
]
_STRETCH = 2048  # values in one request
_STRETCHES = 512  # shared out by size, and as many again by tensor
_MOST_TENSORS = 1500  # beyond this, like tensors share their samples
_THREADS, _TIMEOUT = 32, 20
_CUT_REPLIES = ("RemoteProtocolError", "ReadError", "ReadTimeout")  # its HTTP client's errors


@dataclass(frozen=True)
class Repo:
    model: str
    revision: str | None = None

    def cached(self, name: str) -> Path | None:
        found = _hub().try_to_load_from_cache(self.model, name, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    def locate(self, name: str) -> Any:
        """The file's metadata; None if the model has no such file."""
        hub = _hub()
        with self.errors():
            try:
                url = hub.hf_hub_url(self.model, name, revision=self.revision)
                return _metadata(url)
            except hub.errors.HfHubHTTPError as error:
                # Its subclasses say that more is missing than the file.
                plain = (
                    type(error) is hub.errors.HfHubHTTPError and error.response.status_code == 404
                )
                if plain or isinstance(error, hub.errors.EntryNotFoundError):
                    return None
                raise

    def download(self, name: str) -> Path:
        with self.errors():
            return Path(_hub().hf_hub_download(self.model, name, revision=self.revision))

    def download_all(self, patterns: Sequence[str]) -> Path:
        with self.errors():
            options = {"revision": self.revision, "allow_patterns": list(patterns)}
            return Path(_hub().snapshot_download(self.model, **options))

    @contextmanager
    def errors(self, found: bool = False) -> Iterator[None]:
        """With `found`, the model is known to exist, so its spelling is not in doubt."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # its HTTP client's errors share no base class
            kind = type(error).__name__
            if kind == "GatedRepoError":
                raise InputError(
                    f"{self.model} is gated: accept its terms on the Hub and run `hf auth login`, "
                    "or give a local copy"
                ) from error
            if kind == "RevisionNotFoundError":
                raise InputError(f"{self.model} has no revision {self.revision!r}") from error
            if found or _is_temporary(error):
                status = _status(error)
                cause = f"HTTP {status}" if status else f"the connection failed: {kind}"
                raise InputError(
                    f"{self.model} could not be read from the Hugging Face Hub ({cause}): try "
                    f"again later, or run `hf download {self.model}`, and the cache will be used"
                ) from error
            raise InputError(
                f"{self.model} is not a file or folder here, and no model of that id could be read "
                f"from the Hugging Face Hub ({kind}): check the spelling, the network, and that "
                "you are logged in if the model is private"
            ) from error


def _hub() -> Any:
    import huggingface_hub.errors  # the package imports none of its modules until asked
    import huggingface_hub.utils

    return huggingface_hub


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error. A failed download has it in its cause."""
    while error is not None:
        if (reply := getattr(error, "response", None)) is not None:
            return reply.status_code
        error = error.__cause__
    return None


def _is_temporary(error: Exception) -> bool:
    status = _status(error) or 0
    return status == 429 or status >= 500 or type(error).__name__ in _CUT_REPLIES


def _metadata(url: str) -> Any:
    """The first try has no backoff, so that a machine with no network is told at once."""
    try:
        return _hub().get_hf_file_metadata(url, timeout=_TIMEOUT)
    except Exception as error:
        if not _is_temporary(error):
            raise
    return _hub().get_hf_file_metadata(url, timeout=_TIMEOUT, retry_on_errors=True)


def open_model(
    model: str, revision: str | None, whole: bool = False
) -> tuple[RawCheckpoint, Path | None]:
    """Its weights, and its config.json. With `whole` they are downloaded, and else only sampled."""
    try:
        hub = _hub()
    except ImportError:
        raise InputError(
            f"{model} is not a file or folder here: check the path, or if it is a Hugging Face "
            "model id, install the extra that fetches those: pip install 'ulpfreeze[hub]'"
        ) from None
    repo = Repo(model, revision)
    with repo.errors():
        for name in _NAMES:
            if (path := repo.cached(name)) and all(map(repo.cached, _shards(path))):
                return read_file(path), repo.cached("config.json")
    name, found = next(((n, m) for n in _NAMES if (m := repo.locate(n))), ("", None))
    if found is None:
        raise InputError(
            f"{model} is not a file or folder here, and the Hugging Face Hub has no safetensors or "
            "PyTorch weights at the top of such a model: check the spelling, or download the part "
            "that you train and give its path"
        )
    config = repo.download("config.json") if repo.locate("config.json") else None
    index = repo.download(name) if name.endswith(".json") else None
    files = _shards(index) if index else [name]
    # Before version 1.0, huggingface_hub has another HTTP client.
    if whole or ".bin" in name or not hasattr(hub.utils, "http_stream_backoff"):
        paths = [repo.download(file) for file in files]
        return read_file(index or paths[0]), config
    pinned = replace(repo, revision=found.commit_hash or revision)
    with ThreadPoolExecutor(_THREADS) as pool:
        headers = list(pool.map(lambda file: _header(pinned, file), files))
        tensors = {n: t for header in headers for n, t in header.items() if n != METADATA}
        samples, size = _sampled(tensors, pool)
    saved = dicts.read(Path(model), {METADATA: None} | samples)
    saved.notes.append(
        f"The weights are a sample of {size / 1e6:.2g} MB from the Hub, which can miss a tensor's "
        "largest value, and so its overflow or its scale. A local copy is read whole."
    )
    return saved, config


def _shards(path: Path) -> list[str]:
    if not path.name.endswith(".index.json"):
        return []
    with as_input_error(path):
        names = sorted(set(read_json(path)["weight_map"].values()))
        for name in names:
            shard_path(path, name)  # refuses one that lies outside
        return names


@dataclass(eq=False)
class RemoteBlock(Block):
    repo: Repo = field(kw_only=True)
    url: str = field(kw_only=True)

    def view(self, start: int, size: int) -> memoryview:
        # huggingface_hub 1.3 does not by default retry a reply that was cut short.
        request = self._request(start, size) | {"retry_on_exceptions": Exception}
        with self.repo.errors(found=True):
            reply = _hub().utils.http_backoff("GET", self.url, **request)
            self._check_status(reply)
        if len(reply.content) != size:
            raise InputError(f"{self.path} on the Hub is shorter than its header says")
        return memoryview(reply.content)

    def check_ranges(self) -> None:
        """This reads no body: from a server that ignores ranges, `view` would get all the file."""
        with (
            self.repo.errors(found=True),
            _hub().utils.http_stream_backoff("GET", self.url, **self._request(0, 8)) as reply,
        ):
            self._check_status(reply)

    def _request(self, start: int, size: int) -> dict[str, object]:
        hub, start = _hub(), self.start + start
        headers = {"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"}
        if urlsplit(self.url).netloc == urlsplit(hub.constants.ENDPOINT).netloc:
            headers |= hub.utils.build_hf_headers()  # the token goes to no other host
        return {"headers": headers, "timeout": _TIMEOUT, "follow_redirects": True}

    def _check_status(self, reply: Any) -> None:
        _hub().utils.hf_raise_for_status(reply)
        if reply.status_code != 206:
            raise InputError(
                f"the server of {self.repo.model} ignores range requests, so it cannot be "
                f"sampled: run `hf download {self.repo.model}`, and the cache will be used"
            )


def _header(repo: Repo, name: str) -> StateDict:
    path = Path(repo.model, name)
    if (found := repo.locate(name)) is None:
        raise InputError(f"{repo.model} lacks {name}, which its index names")
    whole = RemoteBlock(path, 0, found.size, repo=repo, url=found.location)
    whole.check_ranges()
    length = int.from_bytes(whole.view(0, 8), "little")
    check_header(path, length)
    with as_input_error(path):
        data = replace(whole, start=8 + length, size=whole.size - 8 - length)
        return safetensors_in(data, whole.view(8, length).tobytes())


def _sampled(tensors: dict[str, LazyTensor], pool: ThreadPoolExecutor) -> tuple[StateDict, int]:
    """Stand-ins for the tensors, and the bytes that were read for them."""
    families: dict[object, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        if tensor.dtype in FLOATS and tensor.size:
            families[re.sub(r"\d+", "", name), tensor.shape, tensor.dtype].append(name)
    # A mixture of experts has too many tensors to ask for each.
    every = math.ceil(len(tensors) / _MOST_TENSORS)
    source = {
        n: names[i // every * every] for names in families.values() for i, n in enumerate(names)
    }
    read = {name: cast(Extent, tensors[name].storage) for name in source.values()}
    total, parts = sum(tensors[name].size for name in read), {}
    for name, extent in read.items():
        size, width = math.prod(extent.shape), bits_dtype(extent.dtype).itemsize
        count = max(2, round(_STRETCHES * (size / total + 1 / len(read))))
        starts, length = np.zeros(1, int), size
        if size > 2 * count * _STRETCH:
            blocks = np.array([[size // BLOCK], [count], [_STRETCH // BLOCK]])
            starts, length = stratified(blocks[0], blocks[1], blocks[2], 0) * BLOCK, _STRETCH
        stretches = (
            replace(extent, start=extent.start + int(at) * width, shape=(length,)) for at in starts
        )
        parts[name] = [pool.submit(stretch) for stretch in stretches]
    try:
        values = {name: np.stack([part.result() for part in parts[name]]) for name in parts}
    finally:
        pool.shutdown(cancel_futures=True)
    moved = sum(v.size * bits_dtype(read[name].dtype).itemsize for name, v in values.items())
    return tensors | {
        name: _stand_in(tensors[name], values[source[name]]) for name in source
    }, moved


def _stand_in(tensor: LazyTensor, stretches: np.ndarray) -> LazyTensor:
    """Each of the tensor's equal parts repeats the stretch that was read from it."""
    count, length = stretches.shape

    def take(positions: np.ndarray) -> np.ndarray:
        return stretches[positions * count // tensor.size, positions % length]

    return LazyTensor.from_take(tensor.shape, tensor.dtype, take)
