import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from ulpfreeze.errors import InputError
from validation import corpus, download
from validation.cifar import cifar100

CONTENT = b"to be, or not to be\n" * 1000
SUM = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def server(monkeypatch):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(404 if self.path == "/absent" else 200)
            self.send_header("Content-Length", str(len(CONTENT)))
            self.end_headers()
            self.wfile.write(
                {"/short": CONTENT[:99], "/other": CONTENT.upper()}.get(self.path, CONTENT)
            )

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}", asked
        http.shutdown()


def test_a_file_is_fetched_once(server, tmp_path, monkeypatch):
    url, asked = server
    monkeypatch.setattr(download, "SOURCES", {"text": [download.Source("a", f"{url}/good", SUM)]})
    for _ in range(2):
        assert download.main(["text", "--data", str(tmp_path / "new")]) == 0
    assert (tmp_path / "new" / "a").read_bytes() == CONTENT
    assert asked == ["/good"]


@pytest.mark.parametrize(("path", "cause"), [("absent", "404"), ("short", "SHA"), ("other", "SHA")])
def test_a_bad_download_leaves_nothing(server, tmp_path, path, cause):
    with pytest.raises(InputError, match=cause):
        download.fetch(download.Source("a", f"{server[0]}/{path}", SUM), tmp_path)
    assert not list(tmp_path.iterdir())


def test_another_file_of_the_same_name_is_kept(server, tmp_path):
    (tmp_path / "a").write_text("mine")
    with pytest.raises(InputError, match="move it away"):
        download.fetch(download.Source("a", f"{server[0]}/good", SUM), tmp_path)
    assert (tmp_path / "a").read_text() == "mine"


def cifar_archive(folder, change=lambda content: content):
    rng, records = np.random.default_rng(0), {}
    with tarfile.open(folder / "cifar-100-binary.tar.gz", "w:gz") as archive:
        for name, size in (("train.bin", 6), ("test.bin", 3)):
            records[name] = rng.integers(256, size=(size, 3074), dtype=np.uint8)
            records[name][:, :2] = rng.integers((20, 100), size=(size, 2))
            content = change(records[name].tobytes())
            member = tarfile.TarInfo(f"cifar-100-binary/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return records


def test_cifar_has_fine_labels_and_colour_planes(tmp_path):
    records = cifar_archive(tmp_path)
    data = cifar100(tmp_path)
    assert data.held_out[1].tolist() == records["test.bin"][:, 1].tolist()
    green = records["train.bin"][:, 2 + 1024 : 2 + 2048]
    pixel = records["test.bin"][2, 2 + 1024 + 32 * 5 + 7]
    expected = (pixel - green.mean()) / green.std(ddof=1)
    assert data.held_out[0][2, 1, 5, 7].item() == pytest.approx(expected, abs=1e-5)

    (tmp_path / "unpacked" / "cifar-100-binary").mkdir(parents=True)
    for name, array in records.items():
        array.tofile(tmp_path / "unpacked" / "cifar-100-binary" / name)
    assert cifar100(tmp_path / "unpacked").source == data.source


def test_cifar_refuses_missing_and_broken_files(tmp_path):
    with pytest.raises(InputError, match="is missing"):
        cifar100(tmp_path)
    for change in (lambda c: c[:-1], lambda c: b"", lambda c: b"\xff" * len(c)):
        cifar_archive(tmp_path, change)
        with pytest.raises(InputError, match="does not hold valid CIFAR-100 records"):
            cifar100(tmp_path)
    archive = tmp_path / "cifar-100-binary.tar.gz"
    archive.write_bytes(archive.read_bytes()[:60])
    with pytest.raises(InputError, match="truncated or damaged"):
        cifar100(tmp_path)


@pytest.fixture
def words(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(50)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def test_a_corpus_keeps_every_token_in_order(words, monkeypatch):
    monkeypatch.setattr(corpus, "_PIECE", 10)
    numbers = np.random.default_rng(0).integers(50, size=1000)
    (words / "corpus.txt").write_text("".join(f"w{n}\n" for n in numbers))
    data = corpus.corpus(words)
    assert data.train.tolist() == numbers[:900].tolist()
    assert data.held_out.tolist() == numbers[900:].tolist()
    assert data.classes == 50


def test_token_files_give_batches(tmp_path):
    np.arange(40_000, 50_000, dtype=np.uint16).tofile(tmp_path / "train.bin")
    np.arange(100, dtype=np.uint16).tofile(tmp_path / "val.bin")
    inputs, targets = next(corpus.corpus(tmp_path).batches(4, 8, seed=0))
    assert inputs.min() >= 40_000
    assert torch.equal(targets, inputs + 1)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "has no corpus"),
        ({"corpus.txt": b"\xff"}, "not UTF-8"),
        ({"corpus.txt": b"w1", "tokenizer.json": b"{"}, "cannot load a tokenizer"),
        ({"train.bin": b"\0\0"}, r"val\.bin is missing"),
        ({"train.bin": b"\0\0\0", "val.bin": b"\0\0"}, "truncated"),
        ({"train.bin": b"\xff\xff", "val.bin": b"\0\0"}, "outside GPT-2's vocabulary"),
    ],
)
def test_a_bad_corpus_is_refused(words, files, cause):
    for name, content in files.items():
        (words / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        corpus.corpus(words)
