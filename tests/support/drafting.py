"""Runs `scale-seq draft` as a user does, and serves what it wrote."""

import json
import re
import signal
import subprocess

from support import drafts, speculation, states
from support.commands import COMMAND, environment
from support.reference import Reference
from support.server import unused_models


def write_model(folder, streams=2):
    """Its answers are short, and a draft can learn much of them in seconds."""
    config = drafts.checkpoints.make_config(streams, max_position_embeddings=96, qk_norm_gain=0.2)
    tensors = drafts.checkpoints.make_tensors(config)
    tensors["lm_head.weight"] *= 4
    for name in tensors:
        if name.endswith("o_proj.weight"):
            tensors[name] *= 0.25
    return drafts.checkpoints.write_files(folder, config, tensors)


def start(*arguments, launcher=COMMAND):
    env = environment() | {"SGLANG_DISABLED_MODEL_ARCHS": unused_models()}
    command = [*launcher, "draft", *map(str, arguments)]
    return subprocess.Popen(
        command,
        env=env,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        # A shell's background jobs inherit an ignored Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def train(*arguments, **options):
    """Returns the tokens a step that it printed, and all that it printed."""
    process = start(*arguments, **options)
    output = process.communicate()[0]
    print(output)
    assert process.returncode == 0
    return float(re.search(r"([\d.]+) tokens a step", output)[1]), output


def train_on(num_tokens, model, out, *flags, **options):
    """As `train`. A slow machine needs several runs to get so far."""
    while True:
        result = train(model, out, *flags, **options)
        if record(out)["trained_tokens"] >= num_tokens:
            return result


def record(out):
    return json.loads((out.with_name(f"{out.name}.work") / "run.json").read_text())


def flags(draft):
    return f"--speculative-algorithm EAGLE3 --speculative-draft-model-path {draft}"


def tokens_a_step(server, out, tolerance):
    """On the prompts that the run held out, whose answers must be the reference's."""
    texts = {}
    for file in out.with_name(f"{out.name}.work").glob("states/held-out*"):
        ids, _, metadata = states.read(file.parent, file.stem)
        start = int(metadata["prompt_tokens"])
        texts[tuple(ids[:start].tolist())] = len(ids) - start
    completions, reference = [], Reference(server.model)
    # `draft` cannot judge a step that runs past the saved answer, so end each before that step.
    while texts := {prompt: length for prompt, length in texts.items() if length > 1}:
        samplings = [{"temperature": 0, "max_new_tokens": length} for length in texts.values()]
        answers = server.generate_batch(list(map(list, texts)), None, -1, sampling_params=samplings)
        speculation.assert_greedy(reference, answers, tolerance)
        for each in answers:
            steps = speculation.accepted([each])
            if 1 + steps.total() + sum(steps.elements()) > len(each.output):
                texts[tuple(each.prompt)] = len(each.output) - 1
            else:
                completions.append(each)
                del texts[tuple(each.prompt)]
    counts = speculation.accepted(completions)
    return 1 + sum(count * steps for count, steps in counts.items()) / counts.total()
