"""A text corpus in GPT-2's tokens."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ulpfreeze.errors import InputError
from ulpfreeze.support.files import write_atomically
from validation.data import Text
from validation.download import file_sha256

VOCABULARY = 50_257
TOKENIZER = "openai-community/gpt2"
_PIECE = 1 << 16  # characters tokenized at a time, rounded up to whole lines


def corpus(folder: Path) -> Text:
    """`train.bin` and `val.bin` if they are there, or else `corpus.txt`.

    The first two are token numbers as uint16, which is how nanoGPT prepares OpenWebText. The
    text is tokenized by the folder's `tokenizer.json`, or else by GPT-2's, fetched by name.
    """
    if (folder / "train.bin").exists():
        return _token_files(folder)
    path = folder / "corpus.txt"
    if not path.is_file():
        raise InputError(
            f"{folder} has no corpus: add corpus.txt (any UTF-8 text), or train.bin and val.bin "
            "(GPT-2's tokens as uint16)"
        )
    tokenizer, tokenizer_path = _tokenizer(folder)
    parts, pieces = [np.empty(0, np.uint16)], _pieces(path)
    while batch := list(islice(pieces, 64)):
        parts += [np.array(each.ids, np.uint16) for each in tokenizer.encode_batch(batch)]
    tokens = torch.from_numpy(np.concatenate(parts))
    cut = len(tokens) * 9 // 10
    source = {
        "name": path.name,
        "split": "last tenth held out",
        "tokens": len(tokens),
        "sha256": file_sha256(path),
        "tokenizer_sha256": file_sha256(tokenizer_path),
    }
    return Text(tokens[:cut], tokens[cut:], tokenizer.get_vocab_size(), source)


def _pieces(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8", newline="") as file:
            while lines := file.readlines(_PIECE):
                yield "".join(lines)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: convert it, or use another file") from None


def _tokenizer(folder: Path) -> tuple[Any, Path]:
    try:
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer
    except ImportError:
        raise InputError("corpus.txt needs a tokenizer: pip install 'ulpfreeze[trainer]'") from None
    path = folder / "tokenizer.json"
    try:
        if not path.exists():
            path = Path(hf_hub_download(TOKENIZER, path.name))
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(
            f"cannot load a tokenizer ({error}): put {TOKENIZER}'s tokenizer.json in {folder}"
        ) from None
    if tokenizer.get_vocab_size() > 1 << 16:
        raise InputError(f"{path} has more than 65,536 tokens: use {TOKENIZER}'s")
    return tokenizer, path


def _token_files(folder: Path) -> Text:
    parts, digests = [], {}
    for path in (folder / "train.bin", folder / "val.bin"):
        if not path.is_file() or not path.stat().st_size or path.stat().st_size % 2:
            raise InputError(f"{path} is missing, empty or truncated: write it again as uint16")
        tokens = np.memmap(path, np.uint16, "c")  # copy on write: the file cannot change
        if tokens.max() >= VOCABULARY:
            raise InputError(f"{path} has ids outside GPT-2's vocabulary: write it again as uint16")
        parts.append(torch.from_numpy(tokens))
        digests[path.name] = file_sha256(path)
    source = {"name": "GPT-2 token files", "tokens": sum(map(len, parts)), "sha256": digests}
    return Text(parts[0], parts[1], VOCABULARY, source)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m validation.corpus",
        description="Write corpus.txt as train.bin and val.bin, which need no tokenizer to read.",
    )
    parser.add_argument(
        "--data", type=Path, required=True, metavar="DIR", help="the folder with corpus.txt"
    )
    folder = parser.parse_args(argv).data
    try:
        if (folder / "train.bin").exists():
            raise InputError(f"{folder / 'train.bin'} exists: move it away first")
        text = corpus(folder)
        for name, tokens in (("val.bin", text.held_out), ("train.bin", text.train)):
            write_atomically(folder / name, tokens.numpy().tobytes())
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
