"""`--data`, and the prompts that the model writes."""

import asyncio
import json

import pytest

from scale_seq.drafts.data import read_rows
from scale_seq.drafts.prompts import Prompts
from scale_seq.errors import ToolError
from support.checkpoints import write_tokenizer

ASKED = "<|im_start|>user\nHi é<|im_end|>\n<|im_start|>assistant\n"
USER = {"role": "user", "content": "Hi é"}


@pytest.fixture
def prompts_of(tmp_path):
    def make(*rows, has_template=True):
        write_tokenizer(tmp_path)
        if not has_template:
            (tmp_path / "chat_template.jinja").unlink()
        (file := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return Prompts(tmp_path, read_rows(file) if rows else [])

    return make


def next_text(prompts, is_held_out=False):
    async def write(ids, count):
        return prompts.tokenizer.encode(" so")

    return prompts.tokenizer.decode(asyncio.run(prompts.next(is_held_out, write)).ids)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi é", "completion": "Hello", "messages": None},
        {"prompt": [USER]},
        {"messages": [USER, {"role": "assistant", "content": "Hello"}], "id": 7},
        {"messages": [{"role": "User", "content": [{"type": "text", "text": "Hi é"}]}]},
        {"messages": [USER, {"role": "assistant", "content": None, "tool_calls": []}]},
        {"conversations": [{"from": "human", "value": "Hi é"}, {"from": "gpt", "value": "Hello"}]},
        {"conversation": [USER], "system": ""},
    ],
)
def test_the_usual_forms_give_one_prompt(prompts_of, row):
    assert next_text(prompts_of(row)) == ASKED


def test_a_text_is_continued_from_its_middle(prompts_of):
    assert next_text(prompts_of({"text": "0123456789"})) == "012345"
    assert next_text(prompts_of({"prompt": "0123456789"}, has_template=False)) == "0123456789"


def test_the_model_writes_its_own(prompts_of):
    texts = {next_text(prompts) for prompts in [prompts_of()] for _ in range(40)}
    assert len(texts) > 5 and ASKED.replace("Hi é", " so") in texts
    assert next_text(prompts_of(has_template=False)) == "<|endoftext|> so"


def test_held_out_rows_are_the_same_in_every_run_and_never_trained_on(prompts_of):
    rows = [{"prompt": f"question {number}"} for number in range(30)]
    first, second = prompts_of(*rows), prompts_of(*rows)
    held = {next_text(first, True) for _ in range(9)}
    assert len(held) == 3 and held == {next_text(second, True) for _ in range(9)}
    trained = {next_text(second) for _ in range(60)}
    assert len(trained) == 27 and not held & trained


def test_a_file_from_windows_reads_as_a_clean_one(tmp_path):
    line = json.dumps({"prompt": "a\u2028b"}, ensure_ascii=False)
    (file := tmp_path / "data.jsonl").write_text(f"\ufeff{line}\r\n\r\n {line} \r\n", newline="")
    assert [row.text for row in read_rows(file)] == ["a\u2028b"] * 2


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"prompt": "a"', "is not JSON"),
        (b'{"prompt": "\xe9"}', "is not UTF-8"),
        (b'["a"]', "is no JSON object"),
        (b'{"text": null}', "has nothing under messages"),
        (b'{"prompt": 5}', "needs a string under prompt"),
        (b'{"prompt": " "}', "has only white space"),
        (b'{"messages": "Hi"}', "needs a list of messages"),
        (b'{"messages": [{"role": "user"}]}', "has a user message without content"),
        (b'{"messages": [{"role": "bot", "content": "a"}]}', "has the role 'bot'"),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', "has no message from a user"),
        (
            b'{"messages": [{"role": "user", "content": [{"image": "a"}]}]}',
            "has content that is not",
        ),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, words):
    (file := tmp_path / "data.jsonl").write_bytes(b'{"prompt": "a"}\n\n' + line)
    with pytest.raises(ToolError, match=f"data.jsonl, line 3, {words}"):
        read_rows(file)


def test_a_chat_needs_a_template(prompts_of):
    with pytest.raises(ToolError, match="line 2, is a chat, and the model has no chat template"):
        prompts_of({"text": "a"}, {"messages": [USER]}, has_template=False)
