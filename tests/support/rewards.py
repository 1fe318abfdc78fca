"""A reward model, and its scores by the reference."""

import torch
from safetensors.torch import load_file

from support import checkpoints
from support.reference import Reference

PAD = checkpoints.BYTE_TOKENS


def write_reward_model(folder, streams, labels=("bad", "fair", "good")):
    """Returns a function from ids to their scores. The causal model lies beside it."""
    causal = checkpoints.write_checkpoint(folder.with_name(f"{folder.name}-causal"), streams)
    tensors, reference = load_file(causal / "model.safetensors"), Reference(causal)
    head = tensors["score.weight"] = tensors.pop("lm_head.weight")[: len(labels)].clone()
    config = checkpoints.make_config(
        streams,
        architectures=["Qwen3ScaleSeqForSequenceClassification"],
        id2label=dict(enumerate(labels)),
        pad_token_id=PAD,
        tie_word_embeddings=True,
    )
    checkpoints.write_files(folder, config, tensors)
    return lambda ids: reference.states(ids)[-1] @ head.float().T


def classified(server, texts):
    response = server.post("/classify", {"input_ids": texts})
    assert response.ok, response.text
    return torch.tensor([answer["embedding"] for answer in response.json()])
