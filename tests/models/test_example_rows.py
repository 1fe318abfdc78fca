"""The data that the examples read."""

import json

import click
import pytest
from transformers import AutoTokenizer

from examples import rows
from support.checkpoints import write_tokenizer

USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "None"}
ASKED, ANSWERED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "None<|im_end|>\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Each row's text, and the part of it that is scored."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    write_tokenizer(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)

    def texts(content, name="data [1].jsonl"):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / name).write_text(text)
        return [
            (
                tokenizer.decode(row["input_ids"]),
                tokenizer.decode([i for i in row["labels"] if i >= 0]),
            )
            for row in rows.read(str(tmp_path / name), tokenizer)
        ]

    return texts


@pytest.mark.parametrize(
    ("row", "prompt", "scored"),
    [
        ({"question": "Hi", "answer": "None", "id": 3}, ASKED, ANSWERED),
        ({"prompt": [USER], "completion": [REPLY]}, ASKED, ANSWERED),
        ({"messages": [USER, REPLY], "source": None}, "", ASKED + ANSWERED),
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "None"}]},
            "",
            ASKED + ANSWERED,
        ),
        ({"prompt": "1 +", "completion": " 1"}, "1 +", " 1<|endoftext|>"),
        ({"text": "Hi"}, "", "Hi<|endoftext|>"),
    ],
)
def test_the_forms_that_trl_takes(read, row, prompt, scored):
    assert read([row]) == [(prompt + scored, scored)]


def test_other_files(read):
    assert read("\ufeffQuestion, answer\r\nHi,None\r\n,\r\n", "data.CSV") == [
        (ASKED + ANSWERED, ANSWERED)
    ]
    assert read("text\n007\n", "numbers.csv")[0][0] == "007<|endoftext|>"
    assert [text for text, _ in read("a\n\nb\n", "data.txt")] == [
        "a<|endoftext|>",
        "b<|endoftext|>",
    ]


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"question": "a", "answer": "b"}, {"question": "a", "answer": None}),
        ({"text": "a"}, {"text": None}),
        ({"prompt": "a", "completion": "b"}, {"prompt": "a"}),
        ({"messages": [USER]}, {"messages": [USER, {"role": "assistant", "content": None}]}),
        ({"messages": [USER]}, {"messages": []}),
    ],
)
def test_a_null_is_never_text(read, good, bad):
    with pytest.raises(click.UsageError, match="Row 2 of "):
        read([good, bad])


@pytest.mark.parametrize("text", ["", "\n", '{"text": "a"}\n{"text": "b"\n'])
def test_a_file_that_cannot_be_read(read, text):
    with pytest.raises(
        click.UsageError, match="line 2 is not JSON" if text.strip() else "is empty"
    ):
        read(text)
