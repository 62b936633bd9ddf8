"""The text of `trial --text`: plain text, or JSON Lines whose rows have `text` or `messages`."""

import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.support.files import open_input

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PIECE = 1 << 16  # characters tokenized at a time, in whole lines
_MOST_CHARACTERS = 1 << 27  # far more than a trial uses


@dataclass(frozen=True)
class Row:
    place: str  # the file and the line
    fields: dict[str, Any]


def read_text_file(path: Path) -> list[str | Row]:
    """Pieces of plain text, or the rows of JSON Lines. It needs no tokenizer, so it fails early."""
    pieces = _read_pieces(path)
    if path.suffix.lower() not in _JSON_SUFFIXES:
        return list(pieces)
    lines = enumerate("".join(pieces).split("\n"), 1)
    return [_parse_row(f"{path}, line {number}", line) for number, line in lines if line.strip()]


def training_text(part: str | Row, tokenizer: Any) -> str:
    if isinstance(part, str):
        return part
    text, end = part.fields.get("text"), tokenizer.eos_token or "\n"
    if text is None:
        text = _through_chat_template(part, tokenizer)
    elif not text.endswith(end):
        text += end
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(
            f"{part.place} has half of a character (a lone \\u surrogate): mend or drop that row"
        ) from None
    return text


def _read_pieces(path: Path) -> list[str]:
    pieces: list[str] = []
    with open_input(path) as file, io.TextIOWrapper(file, "utf-8-sig") as text:
        try:
            while len(pieces) * _PIECE < _MOST_CHARACTERS and (lines := text.readlines(_PIECE)):
                pieces.append("".join(lines))
        except UnicodeDecodeError:
            pieces = ["\0"]
    if any("\0" in piece for piece in pieces):  # as in UTF-16 with no byte-order mark
        raise InputError(f"{path} is not UTF-8 text: save it as that")
    if not any(map(str.strip, pieces)):
        raise InputError(
            f"{path} is empty: give the text that the real run trains on, or some of it"
        )
    return pieces


def _parse_row(place: str, line: str) -> Row:
    remedy = 'give JSON Lines, with one object such as {"text": "..."} on each line'
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{place} is not JSON ({getattr(error, 'msg', error)}): {remedy}"
        ) from None
    if not isinstance(fields, dict):
        raise InputError(f"{place} is not a JSON object: {remedy}")
    if fields.get("text") is not None:
        if not isinstance(fields["text"], str):
            raise InputError(f'{place} has a "text" that is not a string: make it one')
    elif fields.get("messages") is not None:
        _check_messages(place, fields["messages"])
    else:
        keys = abbreviate_names(repr(key) for key, value in fields.items() if value is not None)
        raise InputError(
            f'{place} has no "text" and no "messages" (it has {keys or "nothing"}): put what the '
            "real run trains on under one of those keys"
        )
    return Row(place, fields)


def _check_messages(place: str, messages: object) -> None:
    """A chat template would print a missing content as nothing, and a list as Python does."""
    if not isinstance(messages, list) or not messages or not all(map(_is_message, messages)):
        raise InputError(
            f'{place} has "messages" of another form: give a list of objects, each with a "role" '
            'and a "content" that are strings'
        )


def _is_message(message: object) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    if message.get("content") is None:
        return bool(message.get("tool_calls"))
    return isinstance(message["content"], str)


def _through_chat_template(row: Row, tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        raise InputError(
            f'{row.place} has "messages", but the tokenizer has no chat template: use a model that '
            'has one, or put each formatted conversation under "text"'
        )
    try:
        return tokenizer.apply_chat_template(
            row.fields["messages"], tools=row.fields.get("tools"), tokenize=False
        )
    except Exception as error:  # a template can raise anything
        raise InputError(
            f"the chat template refuses {row.place} ({str(error)[:200]}): mend or drop that row"
        ) from None
