"""Reads a data set through `datasets`, in the forms that TRL trains on, and tokenizes it."""

import glob
import json
import os
from pathlib import Path
from typing import Any

import click
import datasets
from jinja2 import TemplateError

UNSCORED = -100

_BUILDERS = {".csv": "csv", ".parquet": "parquet", ".txt": "text"}  # any other file is JSON
_OPTIONS: dict[str, dict[str, Any]] = {
    "csv": {"na_filter": False, "converters": dict.fromkeys(range(1000), str)},  # "None" is text
}
_FORMS = "messages, text, prompt and completion, or question and answer"
_ROLES = {"human": "user", "gpt": "assistant"}


def read(data: str, tokenizer: Any, default_builder: str = "json") -> list[dict[str, list[int]]]:
    """`data` is a file, a folder or a Hub name. Ids and labels count tokens, as for any model."""
    examples = []
    for number, given in enumerate(_load(data, default_builder), 1):
        if all(isinstance(value, str) and not value.strip() for value in given.values()):
            continue
        row = {name.strip().lower(): value for name, value in given.items() if value is not None}
        try:
            examples.append(_encode(tokenizer, row))
        except (ValueError, TemplateError) as error:
            raise click.UsageError(f"Row {number} of {data}: {error}.") from None
    if not examples:
        raise click.UsageError(f"{data} is empty. Give each row {_FORMS}.")
    return examples


def _load(data: str, default_builder: str) -> Any:
    file, suffix = Path(data), Path(data).suffix.lower()
    try:
        if not file.is_file():
            return datasets.load_dataset(data, split="train")
        builder = "json" if "json" in suffix else _BUILDERS.get(suffix, default_builder)
        encoding = {} if builder == "parquet" else {"encoding": "utf-8-sig"}
        options = encoding | _OPTIONS.get(builder, {})
        return datasets.load_dataset(
            builder, data_files=glob.escape(data), split="train", **options
        )
    except Exception as error:  # its readers share no narrower base
        cause = (suffix == ".jsonl" and _broken_line(file)) or error.__cause__ or error
        raise click.UsageError(f"{data} is empty or cannot be read: {cause}") from None


def _broken_line(file: Path) -> str | None:
    """`datasets` does not say which it is."""
    for number, line in enumerate(file.read_bytes().splitlines() if file.is_file() else (), 1):
        try:
            json.loads(line.strip() or b"{}")
        except ValueError:
            return f"line {number} is not JSON in UTF-8."
    return None


def _encode(tokenizer: Any, row: dict[str, Any]) -> dict[str, list[int]]:
    """A prompt is not scored."""
    if "question" in row:
        row["prompt"] = [{"role": "user", "content": _text(row, "question")}]
        row["completion"] = [{"role": "assistant", "content": _text(row, "answer")}]
    chat = row.get("messages", row.get("conversations"))
    if chat is not None:
        prompt, ids = [], _render(tokenizer, chat, row)
    elif isinstance(row.get("prompt"), list) and isinstance(row.get("completion"), list):
        prompt = _render(tokenizer, row["prompt"], row, add_generation_prompt=True)
        ids = _render(tokenizer, row["prompt"] + row["completion"], row)
    elif "prompt" in row:
        start, rest = _text(row, "prompt"), _text(row, "completion")
        prompt, ids = tokenizer.encode(start), tokenizer.encode(_ended(tokenizer, start + rest))
    elif "text" in row:
        prompt, ids = [], tokenizer.encode(_ended(tokenizer, _text(row, "text")))
    else:
        raise ValueError(f"it needs {_FORMS}, and beside nulls it has {list(row)}")
    shared = len(os.path.commonprefix([prompt, ids]))
    return {"input_ids": ids, "labels": [UNSCORED] * shared + ids[shared:]}


def _render(tokenizer: Any, chat: Any, row: dict[str, Any], **options: bool) -> list[int]:
    if not (isinstance(chat, list) and chat and all(isinstance(each, dict) for each in chat)):
        raise ValueError("a chat must be a list of messages, each with a role and content")
    messages = []
    for message in chat:
        given = {name: value for name, value in message.items() if value is not None}
        if "from" in given:  # ShareGPT
            given |= {
                "role": _ROLES.get(given["from"], given["from"]),
                "content": given.get("value"),
            }
        _text(given, "role")
        content = given.get("content", "") if given.get("tool_calls") else _text(given, "content")
        messages.append(given | {"content": content})
    rendered = tokenizer.apply_chat_template(messages, tools=row.get("tools"), **options)
    return list(rendered["input_ids"])


def _text(fields: dict[str, Any], name: str) -> str:
    if not (isinstance(text := fields.get(name), str) and text):
        raise ValueError(f"{name} must be text, and is {text!r}")
    return text


def _ended(tokenizer: Any, text: str) -> str:
    return text.removesuffix(tokenizer.eos_token) + str(tokenizer.eos_token)
