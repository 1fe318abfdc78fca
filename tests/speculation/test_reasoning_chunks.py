"""The reasoning parser alone, on more texts and cuts than a server has time for."""

import contextvars
from itertools import pairwise

import pytest

PIECES = ["<think>", "</think>", "<tool_call>", "<", "</", "<t", ">", "think", "a", " b", "\n", "€"]


def streamed_and_whole(name, options, chunks):
    from sglang.srt.parser.reasoning_parser import ReasoningParser
    from sglang.srt.scale_seq.parsing import reasoning
    from sglang.srt.scale_seq.parsing.chunks import is_last

    def new_parser():
        parser = ReasoningParser(name, **options)

        def stock(full_text):
            result = parser.detector.detect_and_parse(full_text)
            return result.reasoning_text, result.normal_text

        # The hook, whether or not another test has installed it.
        parser.parse_non_stream = lambda text: reasoning.parse_whole(
            lambda full_text=text: stock(full_text), parser, text
        )
        return parser

    parser, parts = new_parser(), []
    for index, chunk in enumerate(chunks):
        is_last.set(index == len(chunks) - 1)
        parts.append(reasoning.parse_chunk(None, parser, chunk))
    whole = new_parser().parse_non_stream("".join(chunks))
    return tuple(map("".join, zip(*parts, strict=True))), tuple(part or "" for part in whole)


@pytest.mark.short
@pytest.mark.parametrize("name", ["qwen3", "qwen3-thinking", "deepseek-r1"])
@pytest.mark.parametrize("stream_reasoning", [True, False])
def test_chunks_add_up_to_the_whole(name, stream_reasoning, rng):
    for _ in range(1500):
        text = "".join(rng.choices(PIECES, [1] * 8 + [3] * 4, k=rng.randint(1, 14)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(0, len(text))))
        chunks = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
        options = {"stream_reasoning": stream_reasoning}
        streamed, whole = contextvars.Context().run(streamed_and_whole, name, options, chunks)
        assert streamed == whole, chunks
