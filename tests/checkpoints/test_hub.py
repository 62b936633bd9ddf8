"""Opening models by their Hub id, against a local server that answers as the Hub does."""

import json
import math
import os
import re
import subprocess
import sys
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save

from ulpfreeze import InputError, Schedule, preflight

SCHEDULE = Schedule(2e-4, 50)
COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        if body := self.answer():
            self.server.hub.sent.append(len(body))
            self.wfile.write(body)

    def answer(self):
        hub, body, span = self.server.hub, b"", self.headers["Range"]
        model, revision, name = re.fullmatch(r"/(.*)/resolve/([^/]*)/(.*)", self.path).groups()
        hub.asked.append(name)
        status, headers = 404, {"X-Error-Code": "EntryNotFound"}
        if model != "org/model":
            headers = {"X-Error-Code": "GatedRepo" if "gated" in model else "RepoNotFound"}
        elif revision not in ("main", COMMIT, "v1"):
            headers = {"X-Error-Code": "RevisionNotFound"}
        elif name in hub.files:
            file, ranged = hub.files[name], span and hub.ranges
            start, last = map(int, re.findall(r"\d+", span)) if ranged else (0, len(file) - 1)
            status, body = (
                206 if ranged else 200,
                file[start : last + 1] if self.command == "GET" else b"",
            )
            headers = {
                "ETag": sha256(name.encode()).hexdigest(),
                "X-Repo-Commit": COMMIT,
                "Content-Length": last + 1 - start,
            }
        fault = hub.fault(self.command, span) if status < 400 else None
        if fault == "cut":
            self.close_connection = True
            body = body[: len(body) // 2]
        elif fault:
            status, headers, body = fault, hub.fault_headers, b""
        self.send_response(status)
        for key, value in ({"Content-Length": 0} | headers).items():
            self.send_header(key, value)
        self.end_headers()
        return body


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):  # a client that hangs up
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    server = Server(("127.0.0.1", 0), Handler)
    server.hub = SimpleNamespace(files={}, sent=[], asked=[], ranges=True, fault_headers={})
    server.hub.fault = lambda method, span: None  # or a status, or "cut"
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
    }
    settings["HUGGINGFACE_CO_URL_TEMPLATE"] = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
        monkeypatch.setattr(constants, name, value)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server.hub
    server.shutdown()
    server.server_close()


def weights(rows=64):
    torch.manual_seed(0)
    # The rows differ in scale, so that one stretch would be a biased sample.
    scales = torch.linspace(0.01, 0.1, rows)[:, None]
    return {"attn.weight": torch.randn(rows, 512) * scales, "norm.weight": torch.ones(512)}


def sharded(shards):
    names = [
        f"model.safetensors-{i:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))
    ]
    shard_of = {tensor: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
    return names, {"model.safetensors.index.json": json.dumps({"weight_map": shard_of}).encode()}


def test_a_sample_gives_the_frozen_shares_of_the_whole_model(hub):
    whole = weights(20_000)
    hub.files = {"model.safetensors": save(whole), "pytorch_model.bin": b"unread"}
    sampled, local = (preflight(source, SCHEDULE)["bf16"] for source in ("org/model", whole))
    np.testing.assert_allclose(sampled.frozen_share, local.frozen_share, atol=0.01)
    assert sum(hub.sent) < len(hub.files["model.safetensors"]) / 5


def test_the_index_names_the_shards_and_the_cache_is_used(hub):
    from huggingface_hub import hf_hub_download

    shards = [{name: tensor} for name, tensor in weights().items()]
    names, index = sharded(shards)
    hub.files = index | dict(zip(names, map(save, shards), strict=True))
    first = preflight("org/model", SCHEDULE, revision="v1")["bf16"]
    for name in hub.files:
        hf_hub_download("org/model", name)
    hub.asked.clear()
    assert (
        preflight("org/model", SCHEDULE)["bf16"].frozen_share.tolist()
        == first.frozen_share.tolist()
    )
    assert not hub.asked


def test_a_model_with_only_torchs_file_is_downloaded(hub, tmp_path):
    torch.save(weights(), tmp_path / "w")
    hub.files = {"pytorch_model.bin": (tmp_path / "w").read_bytes()}
    assert preflight("org/model", SCHEDULE).parameters == 65 * 512


class Endless:
    """A safetensors file of any size, whose weights repeat."""

    values = (torch.randn(1 << 16, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()

    def __init__(self, shapes):
        entries, end = {}, 0
        for name, shape in shapes.items():
            offsets = [end, end := end + 2 * math.prod(shape)]
            entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        text = json.dumps(entries).encode()
        self.head, self.size = len(text).to_bytes(8, "little") + text, end

    def __len__(self):
        return len(self.head) + self.size

    def __getitem__(self, span):
        if span.stop <= len(self.head):
            return self.head[span]
        at = np.arange(span.start - len(self.head), span.stop - len(self.head))
        return self.values.view(torch.uint8).numpy()[at % (1 << 17)].tobytes()


@pytest.mark.slow
def test_a_70b_model_downloads_under_300_mb(hub):
    width, hidden = 8192, 28672
    layer = {f"self_attn.{x}_proj": (width if x in "qo" else 1024, width) for x in "qkvo"}
    layer |= {"mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width)}
    layer |= {"mlp.down_proj": (width, hidden), "norm1": (width,), "norm2": (width,)}
    shards = [{f"layers.{i}.{n}.weight": s for n, s in layer.items()} for i in range(80)]
    shards.append(dict.fromkeys(["embed_tokens.weight", "lm_head.weight"], (128256, width)))
    names, index = sharded(shards)
    hub.files = index | dict(zip(names, map(Endless, shards), strict=True))
    prediction = preflight("org/model", Schedule(1e-5, 10))
    print("moved", sum(hub.sent), len(hub.sent))
    assert prediction.parameters > 69e9 and sum(hub.sent) < 300e6


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        ("org/typo", None, "org/typo is not a file or folder here, and no model"),
        ("org/gated", None, "is gated: accept"),
        ("org/model", "v2", "has no revision 'v2'"),
        ("org/model", None, "has no safetensors"),
    ],
)
def test_an_unavailable_model_is_refused_with_the_cause(hub, model, revision, message):
    with pytest.raises(InputError, match=message):
        preflight(model, SCHEDULE, revision=revision)


def test_a_server_that_ignores_ranges_is_refused_with_a_workaround(hub):
    hub.files, hub.ranges = {"model.safetensors": save(weights())}, False
    with pytest.raises(InputError, match=r"ignores range requests.*hf download org/model"):
        preflight("org/model", SCHEDULE)


@pytest.fixture
def waits(monkeypatch):
    """The seconds that huggingface_hub's backoff would have slept."""
    seconds = []
    monkeypatch.setattr("time.sleep", seconds.append)
    return seconds


def among_the_samples(method, span):
    return bool(span) and int(re.findall(r"\d+", span)[0]) > 8


def for_the_metadata(method, span):
    return method == "HEAD"


def for_a_download(method, span):
    return method == "GET" and not span


@pytest.mark.parametrize(
    ("fault", "where"),
    [
        (429, among_the_samples),
        (503, among_the_samples),
        ("cut", among_the_samples),
        (503, for_the_metadata),
    ],
)
def test_a_failed_request_is_retried(hub, waits, fault, where):
    hub.files = {"model.safetensors": save(weights())}
    expected = preflight("org/model", SCHEDULE).to_dict()
    faults = iter([fault])
    hub.fault = lambda *request: next(faults, None) if where(*request) else None
    hub.fault_headers = {"Retry-After": 7}
    assert preflight("org/model", SCHEDULE).to_dict() == expected
    assert next(faults, None) is None


def test_the_wait_is_as_long_as_the_hub_asks(hub, waits):
    hub.files = {"model.safetensors": save(weights())}
    faults = iter([429])
    hub.fault = lambda *request: next(faults, None) if among_the_samples(*request) else None
    hub.fault_headers = {"Retry-After": 30, "RateLimit": '"resolvers";r=0;t=30'}
    preflight("org/model", SCHEDULE)
    assert 30 <= max(waits) < 35


@pytest.mark.parametrize(
    ("fault", "where", "cause"),
    [
        (429, among_the_samples, "HTTP 429"),
        (503, among_the_samples, "HTTP 503"),
        (403, among_the_samples, "HTTP 403"),
        ("cut", among_the_samples, "the connection failed"),
        (429, for_the_metadata, "HTTP 429"),
        (503, for_a_download, "HTTP 503"),
    ],
)
def test_a_lasting_failure_is_named(hub, waits, fault, where, cause):
    hub.files = {"model.safetensors": save(weights()), "config.json": b"{}"}
    hub.fault = lambda *request: fault if where(*request) else None
    with pytest.raises(InputError, match=f"{cause}.*try again later") as raised:
        preflight("org/model", SCHEDULE)
    assert "spelling" not in str(raised.value)


def test_the_command_works_in_a_fresh_process(hub, tmp_path):
    hub.files = {"model.safetensors": save(weights())}
    variables = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    command = [sys.executable, "-m", "ulpfreeze", "preflight", "org/model", "--json"]
    out = subprocess.check_output([*command, "--lr=1e-4", "--steps=9"], env=os.environ | variables)
    assert json.loads(out)["parameters"] == 65 * 512


def test_a_missing_library_is_named(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match=r"ulpfreeze\[hub\]"):
        preflight("org/model", SCHEDULE)


@pytest.mark.parametrize("path", ["./model", "out/typo", "a/b/c", "model.safetensors", "/no/such"])
def test_a_mistyped_path_stays_off_the_network(hub, tmp_path, path):
    (tmp_path / "out").mkdir()
    with pytest.raises(InputError, match="does not exist"):
        preflight(path, SCHEDULE)
    assert not hub.asked
