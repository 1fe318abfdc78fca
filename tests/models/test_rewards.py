"""Reward models and critics, in transformers and on the server."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from support import rewards
from support.commands import pad, prompts, read_config, scale_seq, write_qwen3
from support.launching import resolve
from support.parity import assert_close
from support.reference import Reference
from support.rewards import PAD
from support.server import ADMIN, Server

CODE = {"trust_remote_code": True, "dtype": torch.float32}


@pytest.fixture(scope="module")
def expanded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expanded")
    scale_seq("expand", write_qwen3(folder / "plain"), folder / "model", "--streams", 3)
    return folder / "model"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward")
    score = rewards.write_reward_model(folder / "model", 3)
    with Server(folder / "model", folder, "--chunked-prefill-size 32", env=ADMIN) as server:
        yield server, score


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_reward_model_scores_the_last_token(expanded, side):
    model = AutoModelForSequenceClassification.from_pretrained(expanded, pad_token_id=PAD, **CODE)
    texts = prompts(4, 11)
    inputs = pad(texts, side)
    inputs["input_ids"][inputs["attention_mask"] == 0] = PAD
    states = torch.stack([Reference(expanded).states(ids)[-1] for ids in texts])
    output = model(**inputs, labels=torch.tensor([1, 0]))
    assert_close(output.logits, model.score(states))
    assert_close(output.loss, -output.logits.log_softmax(-1)[[0, 1], [1, 0]].mean())


def test_a_critic_scores_each_token(expanded, tmp_path):
    model = AutoModelForTokenClassification.from_pretrained(expanded, num_labels=3, **CODE)
    ids = torch.tensor(prompts(9))
    output = model(ids, labels=ids % 3)
    assert_close(output.logits[0], model.score(Reference(expanded).states(ids[0])))
    assert_close(output.loss, torch.nn.functional.cross_entropy(output.logits[0], ids[0] % 3))
    model.save_pretrained(tmp_path)
    assert_close(
        AutoModelForTokenClassification.from_pretrained(tmp_path, **CODE)(ids).logits, output.logits
    )
    with pytest.raises(SystemExit, match="or for a reward model"):
        resolve(tmp_path, "")


@pytest.mark.short
def test_the_server_gives_the_references_scores(served):
    server, score = served
    texts = prompts(1, 7, 90)
    texts.append(texts[-1][:70] + texts[1])
    wanted = torch.stack([score(ids) for ids in texts])
    assert_close(rewards.classified(server, texts), wanted)
    assert_close(rewards.classified(server, [[*ids, PAD, PAD] for ids in texts]), wanted)
    (answer,) = server.post("/v1/classify", {"model": "m", "input": "abc"}).json()["data"]
    assert_close(torch.tensor(answer["probs"]), score([64, 65, 66]).softmax(-1))
    assert answer["label"] == ("bad", "fair", "good")[score([64, 65, 66]).argmax()]
    reply = server.post("/v1/score", {"query": "a", "items": ["bc"], "apply_softmax": False})
    assert_close(torch.tensor(reply.json()["scores"][0]), score([64, 65, 66]))


def test_it_neither_generates_nor_embeds(served, tmp_path):
    server, _ = served
    for route, body in (("/generate", {"text": "a"}), ("/v1/embeddings", {"input": "a"})):
        reply = server.post(route, body)
        assert reply.status_code == 400 and "send the text to /classify" in reply.text
    assert "is a classifier" in scale_seq("draft", server.model, tmp_path / "out", code=2).output
    with pytest.raises(SystemExit, match="not supported with --is-embedding"):
        resolve(server.model, "--speculative-algorithm NGRAM")


def test_verify_expand_and_an_update(served, tmp_path):
    server, _ = served
    scale_seq("verify", server.model, "--url", server.url)
    scale_seq("doctor", server.model, "--gpu-memory", 24)
    scale_seq("expand", server.model, tmp_path / "same", "--streams", 3)
    assert (
        read_config(tmp_path / "same")["architectures"]
        == read_config(server.model)["architectures"]
    )
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "same", **CODE)
    model.score.weight.data *= 2
    model.save_pretrained(tmp_path / "newer")
    assert "MISMATCH" in scale_seq("verify", tmp_path / "newer", "--url", server.url, code=1).output
    for folder in (tmp_path / "newer", server.model):
        reply = server.post("/update_weights_from_disk", {"model_path": str(folder)})
        assert reply.ok, reply.text
        scale_seq("verify", folder, "--url", server.url)
