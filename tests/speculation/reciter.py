"""A checkpoint that recites scripts: each token has one successor, and the layers add nothing."""

import json
import random

import torch
from tokenizers import AddedToken, normalizers
from transformers import PreTrainedTokenizerFast

from support.checkpoints import BYTE_TOKENS, make_config, make_tensors, table_name, write_files

STREAMS = 2
THINK_END = "</think>"  # sglang counts reasoning tokens up to the token with this text
TEMPLATE = (
    "{% if enable_thinking is defined %}{% endif %}{% for m in messages %}{% if m.content is string"
    " %}{{ m.content }}{% else %}{{ m.content[0].text }}{% endif %}{% endfor %}"
)


def call(city):
    named = json.dumps({"name": "weather", "arguments": {"city": city, "days": [1, 2]}})
    return f"<tool_call>\n{named}\n</tool_call>"


CODER_CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nLima\n</parameter>\n</function>\n"
    "</tool_call>"
)
# Only the first has the tag as one token. The others have every marker cut at random.
SCRIPTS = [
    f"<think>\nTwo cities.\n{THINK_END}\n\nI will look both up.\n{call('Oslo')}\n{call('Bern')}",
    f"<think>\n\n</think>\n\n First, this: {call('Rome')} and then some more words.",
    "<think>a < b, so </thin is no tag</think>\n\nIt is 3 € <tool, <b>all</b> in all.\n\n",
    '<think></think>Broken: <tool_call>\n{"name": "weather", "arguments": {"ci}\n</tool_call> end',
    f"<think>\nI never stop thinking, but call {call('Kyiv')}",
    f"No tags at first, then {call('Doha')}",
    f"<think>\nAnother format.\n</think>\n\nHere it comes.\n\n{CODER_CALL}",
]


def _cut(text, taken, rng):
    """Into pieces that no other place has. A character of several bytes stays apart."""
    pieces = []
    while text:
        plain = text.partition("€")[0]
        fresh = [
            plain[:size]
            for size in range(2, len(plain) + 1)
            if plain[:size] not in taken and size != len(plain) - 1
        ]
        if plain and not fresh:
            return None
        pieces.append(rng.choice(fresh[:5]) if plain else "€")
        taken = taken | {pieces[-1]}
        text = text[len(pieces[-1]) :]
    return pieces


def _pieces():
    rng, taken, scripts = random.Random(0), {THINK_END, "<think>"}, []
    for index, script in enumerate(SCRIPTS):
        scripts.append([f"<start {index}>"])
        for place, part in enumerate(script.split(THINK_END) if index == 0 else [script]):
            while (pieces := _cut(part, taken, rng)) is None:
                pass
            taken |= set(pieces)
            scripts[-1] += [THINK_END] * place + pieces
    return scripts


PIECES = _pieces()


def prompt_for(index):
    """It holds the script's own tokens, for NGRAM to draft from. The tokenizer drops the bars."""
    return "|".join([*PIECES[index], PIECES[index][0]])


def write_reciter(folder):
    added = [piece for script in PIECES for piece in script if piece != "€"] + ["<think>"]
    config = make_config(STREAMS, vocab_size=301 + len(added))
    write_files(folder, config, {})
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, chat_template=TEMPLATE)
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("|", "")
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in added])
    tensors = make_tensors(config)
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            tensor.zero_()
    states = torch.nn.functional.normalize(tensors[table_name(STREAMS - 1)].float())
    for script in PIECES:
        ids = [token for piece in script for token in _ids(tokenizer, piece)]
        for token, successor in zip(ids, [*ids[1:], BYTE_TOKENS], strict=True):
            tensors["lm_head.weight"][successor] += states[token].bfloat16()
    write_files(folder, config, tensors)
    tokenizer.save_pretrained(folder)
    return folder


def _ids(tokenizer, piece):
    return tokenizer.encode(piece) if piece == "€" else [tokenizer.convert_tokens_to_ids(piece)]
