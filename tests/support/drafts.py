"""A target and drafts that often agree, and references for what each draft proposes.

The target's likeliest token is always one of four, and so is a draft's. So random drafts have
chains accepted to every length, and the target depends on its context as much as any other.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama

from support import checkpoints
from support.reference import Reference

WORDS = [64, 65, 66, 67]  # a, b, c and d
DRAFT_VOCAB = list(range(40, 100))
PLAIN = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}


def _keep_words(head, rows):
    """Opposite pairs, so that one of the four always scores above the silent rest."""
    first, second = head[rows[0]].clone(), head[rows[2]].clone()
    head.zero_()
    head[rows] = torch.stack([first, -first, second, -second])


def make_tensors(config, seed):
    tensors = checkpoints.make_tensors(config, seed)
    _keep_words(tensors["lm_head.weight"], WORDS)
    return tensors


def write_qwen3(folder, config, seed):
    return checkpoints.write_files(folder, config, make_tensors(config, seed))


def write_target(folder, streams, **overrides):
    return write_qwen3(folder, checkpoints.make_config(streams, **overrides), seed=0)


def write_target_for(algorithm, folder, streams, **overrides):
    """EAGLE3 reads three distinct layers only in a model of eight."""
    num_layers = 8 if algorithm == "EAGLE3" else 2
    return write_target(folder, streams, num_hidden_layers=num_layers, **overrides)


def write_standalone(folder, **overrides):
    return write_qwen3(folder, checkpoints.SHAPE | PLAIN | overrides, seed=1)


def write_eagle3(folder, **overrides):
    config = checkpoints.SHAPE | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "draft_vocab_size": len(DRAFT_VOCAB),
        **overrides,
    }
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    q, kv = (
        config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value")
    )
    matrices = {
        "fc": (hidden, 3 * hidden),
        "midlayer.self_attn.q_proj": (q, 2 * hidden),
        "midlayer.self_attn.k_proj": (kv, 2 * hidden),
        "midlayer.self_attn.v_proj": (kv, 2 * hidden),
        "midlayer.self_attn.o_proj": (hidden, q),
        "midlayer.mlp.gate_proj": (mlp, hidden),
        "midlayer.mlp.up_proj": (mlp, hidden),
        "midlayer.mlp.down_proj": (hidden, mlp),
        "lm_head": (len(DRAFT_VOCAB), hidden),
    }
    norms = ["hidden_norm", "input_layernorm", "post_attention_layernorm"]
    shapes = matrices | dict.fromkeys(["norm", *(f"midlayer.{name}" for name in norms)], (hidden,))
    generator, tensors = torch.Generator().manual_seed(2), {}
    for name, shape in shapes.items():
        values = 0.08 * torch.randn(shape, generator=generator) + (name not in matrices)
        tensors[f"{name}.weight"] = values.bfloat16()
    _keep_words(tensors["lm_head.weight"], [DRAFT_VOCAB.index(word) for word in WORDS])
    tensors["d2t"] = torch.tensor(DRAFT_VOCAB) - torch.arange(len(DRAFT_VOCAB))
    tensors["t2d"] = torch.isin(torch.arange(config["vocab_size"]), torch.tensor(DRAFT_VOCAB))
    return checkpoints.write_files(folder, config, tensors)


def ngram_proposal(ids, count):
    """What follows the latest of the places most like the last 8 tokens, the nearest first."""

    def likeness(end):
        return [back <= end and ids[end - back] == ids[-1 - back] for back in range(8)], end

    match, extended = max(range(len(ids) - 1), key=likeness), list(ids)
    for offset in range(count):
        extended.append(extended[match + 1 + offset])
    return extended[len(ids) :]


class StandaloneReference(Reference):
    def __call__(self, ids, count):
        extended = list(ids)
        for _ in range(count):
            extended.append(self.distributions(extended)[-1].argmax().item())
        return extended[len(ids) :]


class Eagle3Reference(torch.nn.Module):
    """From transformers' Llama parts. It reads the whole text again for each token."""

    def __init__(self, folder, target):
        super().__init__()
        fields = json.loads((Path(folder) / "config.json").read_text())
        config = LlamaConfig(**fields, attn_implementation="sdpa")
        hidden, depth = config.hidden_size, target.model.config.num_hidden_layers
        named = fields.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids")
        self.layers = [index + 1 for index in named] if named else [2, depth // 2, depth - 3]
        self.target, self.rope = target, llama.LlamaRotaryEmbedding(config)
        self.midlayer = llama.LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm = llama.LlamaRMSNorm(hidden)
        for name in ("q_proj", "k_proj", "v_proj"):
            width = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, torch.nn.Linear(2 * hidden, width, bias=False))
        self.fc = torch.nn.Linear(3 * hidden, hidden, bias=False)
        self.norm = llama.LlamaRMSNorm(hidden)
        self.lm_head = torch.nn.Linear(hidden, len(DRAFT_VOCAB), bias=False)
        tensors = load_file(Path(folder) / "model.safetensors")
        self.load_state_dict({k: v for k, v in tensors.items() if k.endswith(".weight")})

    @torch.no_grad()
    def forward(self, ids, count):
        rows, streams = self.target.rows(ids[:-1])[0].flatten(0, 1), self.target.streams
        inputs = self.target.model.model(inputs_embeds=rows[None], output_hidden_states=True)
        tapped = [inputs.hidden_states[index][0, streams - 1 :: streams] for index in self.layers]
        states, tokens = self.fc(torch.cat(tapped, dim=-1)), list(ids[1:])
        for _ in range(count):
            last = self._layer(self.target.tables[0, tokens][None], states[None])[0, -1:]
            tokens.append(DRAFT_VOCAB[self.lm_head(self.norm(last)).argmax()])
            states = torch.cat([states, last])
        return tokens[-count:]

    def _layer(self, embedded, states):
        layer = self.midlayer
        both = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(states)], dim=-1)
        rotations = self.rope(states, torch.arange(states.shape[1])[None])
        states = states + layer.self_attn(both, rotations, attention_mask=None)[0]
        return states + layer.mlp(layer.post_attention_layernorm(states))


def prepare(algorithm, folder, **overrides):
    """Writes the algorithm's draft there, and returns the flags that use it."""
    flags = f"--speculative-algorithm {algorithm}"
    if algorithm == "NGRAM":
        return flags
    write = write_eagle3 if algorithm == "EAGLE3" else write_standalone
    return f"{flags} --speculative-draft-model-path {write(folder, **overrides)}"


def proposer(server, reference):
    """A function from a text and a count to the tokens that the server's draft should propose."""
    algorithm = server.info["speculative_algorithm"]
    folder = server.info["speculative_draft_model_path"]
    if algorithm == "EAGLE3":
        return Eagle3Reference(folder, reference)
    return ngram_proposal if algorithm == "NGRAM" else StandaloneReference(folder)
