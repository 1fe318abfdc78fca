"""A user's prompts and chats, from JSON lines."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

from scale_seq.errors import ToolError

Message = dict[str, Any]

# Of the fields that a row has, the first counts.
_FIELDS = ("messages", "conversations", "conversation", "prompt", "text")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}


class Row(NamedTuple):
    """It has a chat for the model to answer, a text to continue, or either."""

    place: str
    messages: list[Message] | None
    text: str | None
    tools: Any = None


def read_rows(file: Path) -> list[Row]:
    rows = []
    for number, line in enumerate(file.read_bytes().splitlines(), 1):
        place = f"{file}, line {number}"
        try:
            if text := line.decode("utf-8-sig").strip():
                rows.append(_read_row(place, json.loads(text)))
        except UnicodeError:
            raise ToolError(f"{place}, is not UTF-8. Save the file in that encoding.") from None
        except (json.JSONDecodeError, RecursionError) as error:
            raise ToolError(
                f"{place}, is not JSON ({getattr(error, 'msg', 'nested too deeply')}). "
                "Write one object on each line, in UTF-8."
            ) from None
        except ValueError as error:
            raise ToolError(f"{place}, {error}. Correct the line, or remove it.") from None
    if not rows:
        raise ToolError(f"{file} is empty. Put prompts in it, or leave --data out.")
    return rows


def _read_row(place: str, row: Any) -> Row:
    if not isinstance(row, dict):
        raise ValueError("is no JSON object, and each line must hold one")
    field = next((field for field in _FIELDS if row.get(field)), None)
    if field is None:
        raise ValueError(f"has nothing under {', '.join(_FIELDS[:-1])} or {_FIELDS[-1]}")
    value, text = row[field], None
    if field in ("prompt", "text") and isinstance(value, str):
        text = _read_text(value)
        if not text.strip():
            raise ValueError(f"has only white space under {field}")
        if field == "text":
            return Row(place, None, text)
        value = [{"role": "user", "content": text}]
    elif field == "text" or not isinstance(value, list):
        wanted = "a string" if field in ("prompt", "text") else "a list of messages"
        raise ValueError(f"needs {wanted} under {field}")
    messages = [_read_message(message) for message in value]
    if row.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _read_text(row["system"])})
    while messages and messages[-1]["role"] not in ("user", "tool"):  # the model answers anew
        messages.pop()
    if not messages:
        raise ValueError("has no message from a user")
    tools = row.get("tools") or None
    return Row(place, messages, text, json.loads(tools) if isinstance(tools, str) else tools)


def _read_message(message: Any) -> Message:
    if not isinstance(message, dict):
        raise ValueError("has a message that is no object with a role and content")
    given = {name: value for name, value in message.items() if value is not None}
    role, content = given.get("role", given.get("from")), given.get("content", given.get("value"))
    if (known := _ROLES.get(str(role).lower())) is None:
        raise ValueError(f"has the role {role!r}, and not system, user, assistant or tool")
    if content is None and known != "assistant":  # which may only have called a tool
        raise ValueError(f"has a {known} message without content")
    return given | {"role": known, "content": _read_text("" if content is None else content)}


def _read_text(content: Any) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("has content that is not text")
    return "".join(map(str, texts)).encode(errors="replace").decode()  # of half a surrogate pair
