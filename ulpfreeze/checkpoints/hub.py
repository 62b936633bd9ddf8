"""Read a Hugging Face Hub model from the local cache, or sample it by HTTP range requests."""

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
_WEIGHT_FILES = [
    f"{stem}{suffix}{index}"
    for suffix in (".safetensors", ".bin")
    for stem in _STEMS
    for index in ("", ".index.json")
]
_STRETCH = 2048  # consecutive values in one request
_STRETCHES = 512  # this many are shared out by tensor size, and as many again equally
_MAX_SAMPLED_TENSORS = 1500  # in a model with more, similar tensors share their samples
_THREADS, _TIMEOUT = 32, 20
# The names of the HTTP client's errors for a reply that was cut short.
_INTERRUPTED_ERRORS = ("RemoteProtocolError", "ReadError", "ReadTimeout")


@dataclass(frozen=True)
class Repo:
    model: str
    revision: str | None = None

    def cached(self, name: str) -> Path | None:
        found = _hub().try_to_load_from_cache(self.model, name, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    def locate(self, name: str) -> Any:
        """Return the file's metadata, or None if the model has no such file."""
        hub = _hub()
        with self.errors():
            try:
                url = hub.hf_hub_url(self.model, name, revision=self.revision)
                return _metadata(url)
            except hub.errors.HfHubHTTPError as error:
                # A subclass of this error means that the repo or the revision is missing.
                plain_404 = (
                    type(error) is hub.errors.HfHubHTTPError and error.response.status_code == 404
                )
                if plain_404 or isinstance(error, hub.errors.EntryNotFoundError):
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
        """Turn the Hub's errors into InputErrors.

        With `found`, the model is known to exist, so the message does not suggest a misspelling.
        """
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # the HTTP client's errors share no base class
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
    """Return the HTTP status behind an error. A failed download has it in its `__cause__`."""
    while error is not None:
        if (reply := getattr(error, "response", None)) is not None:
            return reply.status_code
        error = error.__cause__
    return None


def _is_temporary(error: Exception) -> bool:
    status = _status(error) or 0
    return status == 429 or status >= 500 or type(error).__name__ in _INTERRUPTED_ERRORS


def _metadata(url: str) -> Any:
    """Fetch a file's metadata. The first try has no backoff, so being offline fails at once."""
    try:
        return _hub().get_hf_file_metadata(url, timeout=_TIMEOUT)
    except Exception as error:
        if not _is_temporary(error):
            raise
    return _hub().get_hf_file_metadata(url, timeout=_TIMEOUT, retry_on_errors=True)


def open_model(
    model: str, revision: str | None, whole: bool = False
) -> tuple[RawCheckpoint, Path | None]:
    """Return a model's weights and the path of its config.json.

    With `whole` the weights are downloaded. Otherwise they are only sampled, unless cached.
    """
    try:
        hub = _hub()
    except ImportError:
        raise InputError(
            f"{model} is not a file or folder here: check the path, or if it is a Hugging Face "
            "model id, install the extra that fetches those: pip install 'ulpfreeze[hub]'"
        ) from None
    repo = Repo(model, revision)
    with repo.errors():
        for name in _WEIGHT_FILES:
            if (path := repo.cached(name)) and all(map(repo.cached, _shards(path))):
                return read_file(path), repo.cached("config.json")
    for name in _WEIGHT_FILES:
        if found := repo.locate(name):
            break
    else:
        raise InputError(
            f"{model} is not a file or folder here, and the Hugging Face Hub has no safetensors or "
            "PyTorch weights in the top folder of a model with that id: check the spelling, or "
            "download the part "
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
        f"Only a sample of the weights ({size / 1e6:.2g} MB) was read from the Hub. It can miss a "
        "tensor's largest value, which decides overflow and the scale of a scaled format. A local "
        "copy is read whole."
    )
    return saved, config


def _shards(path: Path) -> list[str]:
    if not path.name.endswith(".index.json"):
        return []
    with as_input_error(path):
        names = sorted(set(read_json(path)["weight_map"].values()))
        for name in names:
            shard_path(path, name)  # raises for a shard outside the index's folder
        return names


@dataclass(eq=False)
class RemoteBlock(Block):
    repo: Repo = field(kw_only=True)
    url: str = field(kw_only=True)

    def is_plain(self) -> bool:
        return False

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
        """Check that the server honours ranges, or `view` would get the whole file.

        This request reads no body.
        """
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
    """Return the tensors with samples in place of their values, and the number of bytes read."""
    families: dict[object, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        if tensor.dtype in FLOATS and tensor.size:
            families[re.sub(r"\d+", "", name), tensor.shape, tensor.dtype].append(name)
    # A mixture of experts has too many tensors to request each, so neighbours share one sample.
    sharers = math.ceil(len(tensors) / _MAX_SAMPLED_TENSORS)
    sampled_from = {
        name: names[i // sharers * sharers]
        for names in families.values()
        for i, name in enumerate(names)
    }
    extents = {name: cast(Extent, tensors[name].storage) for name in sampled_from.values()}
    total = sum(tensors[name].size for name in extents)
    requests = {}
    for name, extent in extents.items():
        size, itemsize = math.prod(extent.shape), bits_dtype(extent.dtype).itemsize
        count = max(2, round(_STRETCHES * (size / total + 1 / len(extents))))
        starts, length = np.zeros(1, int), size
        if size > 2 * count * _STRETCH:
            blocks = np.array([[size // BLOCK], [count], [_STRETCH // BLOCK]])
            starts, length = stratified(blocks[0], blocks[1], blocks[2], 0) * BLOCK, _STRETCH
        stretches = (
            replace(extent, start=extent.start + int(start) * itemsize, shape=(length,))
            for start in starts
        )
        requests[name] = [pool.submit(stretch) for stretch in stretches]
    try:
        values = {name: np.stack([r.result() for r in requests[name]]) for name in requests}
    finally:
        pool.shutdown(cancel_futures=True)
    bytes_read = sum(v.size * bits_dtype(extents[n].dtype).itemsize for n, v in values.items())
    samples = {n: _from_stretches(tensors[n], values[sampled_from[n]]) for n in sampled_from}
    return tensors | samples, bytes_read


def _from_stretches(tensor: LazyTensor, stretches: np.ndarray) -> LazyTensor:
    """Return a tensor in which each stratum repeats the stretch that was read from it."""
    count, length = stretches.shape

    def take(positions: np.ndarray) -> np.ndarray:
        return stretches[positions * count // tensor.size, positions % length]

    return LazyTensor.from_take(tensor.shape, tensor.dtype, take)
