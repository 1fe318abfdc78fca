"""Speculation with real weights. Run it with -s for how much a draft gets accepted."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from scale_seq.models.demo import build_demo_model
from speculation import reciter, routes
from support import drafts, speculation
from support.server import Server

pytestmark = pytest.mark.slow

STREAMS, NEW_TOKENS = 2, 48
TEXTS = [
    "The night ferry leaves the harbour at nine, calls at two small islands, and reaches the "
    "mainland before dawn. Cabins must be booked a week ahead, and bicycles travel free.",
    "To make the dough, stir the yeast into warm water and wait ten minutes. Add the flour and "
    "the salt, knead until smooth, and leave it under a damp cloth for an hour.",
    "Each worker takes a job from the queue, writes the result to the database, and then marks "
    "the job as done. A job that fails three times is moved to a separate list.",
]
TASKS = {
    "copying": [f"Repeat this text word for word:\n\n{text}" for text in TEXTS],
    "new text": [
        "Why is the sky blue?",
        "Write a short story about a lighthouse keeper.",
        "Give me three tips for learning a language.",
    ],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the demo model, and the plain Qwen3 that it was expanded from."""
    folder = tmp_path_factory.mktemp("demo")
    build_demo_model(folder / "demo", STREAMS)
    build_demo_model(folder / "base", 1)
    config = json.loads((folder / "base/config.json").read_text()) | drafts.PLAIN
    del config["auto_map"], config["scale_seq_times"]
    (folder / "base/config.json").write_text(json.dumps(config))
    yield folder
    shutil.rmtree(folder)


def answer_tasks(folder, flags=""):
    tokenizer = AutoTokenizer.from_pretrained(folder / "base")
    greedy = {"max_new_tokens": NEW_TOKENS, "temperature": 0}

    def answer(questions):
        chats = [[{"role": "user", "content": question}] for question in questions]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        return server.generate_batch(prompts, None, -1, sampling_params=greedy)

    with Server(
        folder / "demo", folder, f"--dtype float32 {flags}", env=speculation.ALWAYS
    ) as server:
        return {task: answer(questions) for task, questions in TASKS.items()}


@pytest.fixture(scope="module")
def plain_answers(folder):
    return answer_tasks(folder)


@pytest.mark.parametrize(
    ("algorithm", "strength"), [("NGRAM", "copying"), ("STANDALONE", "new text")]
)
def test_a_draft_saves_steps_and_changes_no_token(folder, plain_answers, algorithm, strength):
    flags = f"--speculative-algorithm {algorithm}"
    if algorithm == "STANDALONE":
        flags += f" --speculative-draft-model-path {folder / 'base'}"
    tokens_a_step = {}
    for task, answers in answer_tasks(folder, flags).items():
        assert [each.output for each in answers] == [each.output for each in plain_answers[task]]
        num_tokens = sum(len(each.output) - 1 for each in answers)  # the first is the prefill's
        tokens_a_step[task] = num_tokens / sum(each.meta["spec_verify_ct"] for each in answers)
        print(f"{algorithm}, {task}: {num_tokens} tokens, {tokens_a_step[task]:.2f} a step")
    assert tokens_a_step[strength] > 1.5


def test_streamed_replies_add_up_with_real_text(folder, rng):
    """The demo is asked to copy a reply that reasons and calls a tool."""
    text = f"<think>\nIt may rain.\n</think>\n\nLet me look. {reciter.call('Oslo')}"
    prompt = f"Repeat this text word for word:\n\n{text}"
    parsers = "--reasoning-parser qwen3 --tool-call-parser qwen"
    with (
        Server(folder / "demo", folder, parsers) as plain,
        Server(
            folder / "demo",
            folder,
            f"{parsers} --speculative-algorithm NGRAM",
            env=speculation.ALWAYS,
        ) as drafting,
    ):
        for route in routes.ROUTES:
            for ask in (routes.Ask(prompt, 24), routes.draw_ask(rng, prompt, text, 24)):
                routes.assert_all_agree([plain, drafting], route, ask)
