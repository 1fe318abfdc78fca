"""lm-eval, unchanged, gives the scores of the reference on two small local tasks."""

import json
import os
import subprocess
import sys

import pytest

from support.parity import FLOAT32
from support.server import Server
from support.talker import Talker

pytestmark = pytest.mark.slow

QUESTIONS = [f"Question {number}. {'Think hard. ' * number}The answer is" for number in range(8)]
CHOICES = ["yes", "not", "may", "all"]
NEW_TOKENS = 8


def write_task(folder, name, documents, **settings):
    data = folder / f"{name}.jsonl"
    data.write_text("".join(json.dumps(document) + "\n" for document in documents))
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        **settings,
    }
    (folder / f"{name}.yaml").write_text(json.dumps(task))  # JSON is YAML


def run_lm_eval(server, folder):
    """The results, and each task's samples in order."""
    model = f"model={server.model},base_url={server.url}/v1/completions,max_retries=1"
    command = [
        *(sys.executable, "-m", "lm_eval", "--model", "local-completions", "--model_args", model),
        *("--tasks", "choose,write", "--include_path", folder, "--batch_size", "4"),
        *("--output_path", folder / "out", "--log_samples"),
    ]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder / "cache")}
    run = subprocess.run(
        command, env=os.environ | offline, cwd=folder, capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stderr[-5000:]

    def samples(task):
        (file,) = folder.glob(f"out/*/samples_{task}_*.jsonl")
        return sorted(map(json.loads, file.read_bytes().splitlines()), key=lambda s: s["doc_id"])

    (results,) = folder.glob("out/*/results_*.json")
    return json.loads(results.read_text())["results"], samples("choose"), samples("write")


def test_scores_agree_with_the_reference(tmp_path):
    talker = Talker(tmp_path / "model", 4)
    likelihoods = [[sum(talker.score(q, f" {choice}")) for choice in CHOICES] for q in QUESTIONS]
    texts = [talker.greedy(question, NEW_TOKENS) for question in QUESTIONS]
    # The reference gets 6 of the 8 choices right, and 5 of the texts.
    best = [scores.index(max(scores)) for scores in likelihoods]
    labels = [*best[:6], *((index + 1) % len(CHOICES) for index in best[6:])]
    targets = [*texts[:5], *["wrong"] * 3]

    def documents(answers):
        return [{"question": q, "answer": a} for q, a in zip(QUESTIONS, answers, strict=True)]

    write_task(
        tmp_path,
        "choose",
        documents(labels),
        output_type="multiple_choice",
        doc_to_choice=CHOICES,
        metric_list=[{"metric": "acc"}],
    )
    write_task(
        tmp_path,
        "write",
        documents(targets),
        output_type="generate_until",
        generation_kwargs={"until": ["\n"], "max_gen_toks": NEW_TOKENS, "do_sample": False},
        metric_list=[{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    )
    with Server(talker.folder, tmp_path, "--chunked-prefill-size 64") as server:
        results, chosen, written = run_lm_eval(server, tmp_path)

    for sample, expected in zip(chosen, likelihoods, strict=True):
        found = [float(response[0]) for response in sample["filtered_resps"]]
        assert found == pytest.approx(expected, abs=FLOAT32.largest)
    assert [sample["resps"][0][0] for sample in written] == texts
    assert results["choose"]["acc,none"] == 6 / 8
    assert results["write"]["exact_match,none"] == 5 / 8
