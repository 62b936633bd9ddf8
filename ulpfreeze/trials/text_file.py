"""Reading `trial --text`: plain text, or JSON Lines whose rows have `text` or `messages`."""

import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.support.files import open_input

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PIECE_CHARACTERS = 1 << 16  # tokenized at a time, in whole lines
_MAX_CHARACTERS = 1 << 27  # far more than a trial uses


@dataclass(frozen=True)
class Row:
    location: str  # the file and the line
    fields: dict[str, Any]


def read_text_file(path: Path) -> list[str | Row]:
    """Return pieces of plain text, or the rows of JSON Lines.

    This needs no tokenizer, so a bad file is reported before the model is loaded.
    """
    pieces = _read_pieces(path)
    if path.suffix.lower() not in _JSON_SUFFIXES:
        return list(pieces)
    lines = enumerate("".join(pieces).split("\n"), 1)
    return [_parse_row(f"{path}, line {number}", line) for number, line in lines if line.strip()]


def training_text(item: str | Row, tokenizer: Any) -> str:
    if isinstance(item, str):
        return item
    text, end = item.fields.get("text"), tokenizer.eos_token or "\n"
    if text is None:
        text = _apply_chat_template(item, tokenizer)
    elif not text.endswith(end):
        text += end
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(
            f"{item.location} has invalid Unicode (a lone \\u surrogate): fix or remove that row"
        ) from None
    return text


def _read_pieces(path: Path) -> list[str]:
    pieces: list[str] = []
    with open_input(path) as file, io.TextIOWrapper(file, "utf-8-sig") as text:
        try:
            while len(pieces) * _PIECE_CHARACTERS < _MAX_CHARACTERS:
                lines = text.readlines(_PIECE_CHARACTERS)
                if not lines:
                    break
                pieces.append("".join(lines))
        except UnicodeDecodeError:
            is_utf8 = False
        else:  # UTF-16 with no byte-order mark decodes, but has NULs
            is_utf8 = not any("\0" in piece for piece in pieces)
    if not is_utf8:
        raise InputError(f"{path} is not UTF-8 text: convert it to UTF-8")
    if not any(map(str.strip, pieces)):
        raise InputError(
            f"{path} is empty: give the text that the real run trains on, or some of it"
        )
    return pieces


def _parse_row(location: str, line: str) -> Row:
    advice = 'give JSON Lines, with one object such as {"text": "..."} on each line'
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{location} is not JSON ({getattr(error, 'msg', error)}): {advice}"
        ) from None
    if not isinstance(fields, dict):
        raise InputError(f"{location} is not a JSON object: {advice}")
    if fields.get("text") is not None:
        if not isinstance(fields["text"], str):
            raise InputError(f'{location} has a "text" that is not a string: make it one')
    elif fields.get("messages") is not None:
        _check_messages(location, fields["messages"])
    else:
        keys = abbreviate_names(repr(key) for key, value in fields.items() if value is not None)
        raise InputError(
            f'{location} has no "text" and no "messages" (it has {keys or "nothing"}): put what '
            "the real run trains on under one of those keys"
        )
    return Row(location, fields)


def _check_messages(location: str, messages: object) -> None:
    """Refuse what a chat template would garble: it prints no content as "", and a list by repr."""
    if not isinstance(messages, list) or not messages or not all(map(_is_message, messages)):
        raise InputError(
            f'{location} has "messages" in an unsupported form: give a list of objects, each '
            'with a "role" and a "content" that are strings'
        )


def _is_message(message: object) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    if message.get("content") is None:
        return bool(message.get("tool_calls"))
    return isinstance(message["content"], str)


def _apply_chat_template(row: Row, tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        raise InputError(
            f'{row.location} has "messages", but the tokenizer has no chat template: use a model '
            'that has one, or put each formatted conversation under "text"'
        )
    try:
        return tokenizer.apply_chat_template(
            row.fields["messages"], tools=row.fields.get("tools"), tokenize=False
        )
    except Exception as error:  # a template can raise anything
        raise InputError(
            f"the chat template fails on {row.location} ({str(error)[:200]}): "
            "fix or remove that row"
        ) from None
