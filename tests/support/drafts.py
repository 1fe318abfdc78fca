"""A target and drafts that often agree, and references for what each draft proposes.

The target's likeliest token is always one of four, and so is a draft's. So random drafts have
chains accepted to every length, and the target depends on its context as much as any other.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, Qwen3Config
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

from support import checkpoints
from support.reference import Reference

WORDS = [64, 65, 66, 67]  # a, b, c and d
DRAFT_VOCAB = list(range(40, 100))
PLAIN = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
WINDOWED = {"sliding_window": 9, "layer_types": ["sliding_attention"]}
# What differs in an EAGLE3 draft, for a model of three layers or more.
VARIANTS = {
    "eagle3.1": {
        "fc_norm": True,
        "norm_output": True,
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [-1, 0, 2]},
        **WINDOWED,
    },
    "speculators": {
        "model_type": "qwen3",
        "speculators": {
            **dict.fromkeys(("norm_before_residual", "norm_before_fc", "norm_output"), True),
            "eagle_aux_hidden_state_layer_ids": [1, 2, 3],
        },
    },
}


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


def write_eagle3(folder, speculators=None, **overrides):
    """`speculators` are the fields beside the layer's config, for a draft in that format."""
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
    options = config | (speculators or {})
    if options.get("norm_before_fc"):
        shapes["input_norm"] = (3 * hidden,)
    if options.get("fc_norm"):
        shapes |= {f"fc_norm.{index}": (hidden,) for index in range(3)}
    if config["model_type"] == "qwen3":
        shapes |= {f"midlayer.self_attn.{side}_norm": (config["head_dim"],) for side in "qk"}
    generator, tensors = torch.Generator().manual_seed(2), {}
    for name, shape in shapes.items():
        values = 0.08 * torch.randn(shape, generator=generator) + (name not in matrices)
        tensors[f"{name}.weight"] = values.bfloat16()
    _keep_words(tensors["lm_head.weight"], [DRAFT_VOCAB.index(word) for word in WORDS])
    tensors["d2t"] = torch.tensor(DRAFT_VOCAB) - torch.arange(len(DRAFT_VOCAB))
    tensors["t2d"] = torch.isin(torch.arange(config["vocab_size"]), torch.tensor(DRAFT_VOCAB))
    if speculators is not None:
        del config["architectures"]
        config = {
            "architectures": ["Eagle3DraftModel"],
            "auto_map": {"": "config.Eagle3SpeculatorConfig"},
            "speculators_model_type": "eagle3",
            "draft_vocab_size": config.pop("draft_vocab_size"),
            "transformer_layer_config": config,
            **speculators,
        }
        tensors = {name.replace("midlayer", "layers.0"): each for name, each in tensors.items()}
        tensors["embed_tokens.weight"] = torch.zeros(checkpoints.VOCAB_SIZE, hidden)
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
    """From transformers' parts. It reads the whole text again for each token."""

    def __init__(self, folder, target):
        super().__init__()
        self.fields = fields = json.loads((Path(folder) / "config.json").read_text())
        layer = fields.get("transformer_layer_config", fields)
        is_qwen3 = layer["model_type"] == "qwen3"
        config = (Qwen3Config if is_qwen3 else LlamaConfig)(**layer, attn_implementation="sdpa")
        hidden, self.window = config.hidden_size, layer.get("sliding_window") or 10**6
        outputs = fields.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids", ())
        inputs = fields.get("eagle_aux_hidden_state_layer_ids") or [i + 1 for i in outputs]
        depth = target.model.config.num_hidden_layers
        self.target, self.layers = target, inputs or [2, depth // 2, depth - 3]
        self.rope = llama.LlamaRotaryEmbedding(config)
        self.midlayer = (Qwen3DecoderLayer if is_qwen3 else llama.LlamaDecoderLayer)(config, 0)
        self.midlayer.hidden_norm = llama.LlamaRMSNorm(hidden)
        for name in ("q_proj", "k_proj", "v_proj"):
            width = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, torch.nn.Linear(2 * hidden, width, bias=False))

        def norm_if(field, width):
            return llama.LlamaRMSNorm(width) if fields.get(field) else torch.nn.Identity()

        self.input_norm = norm_if("norm_before_fc", 3 * hidden)
        self.fc_norm = torch.nn.ModuleList(norm_if("fc_norm", hidden) for _ in range(3))
        self.fc = torch.nn.Linear(3 * hidden, hidden, bias=False)
        self.norm = llama.LlamaRMSNorm(hidden)
        self.lm_head = torch.nn.Linear(hidden, fields["draft_vocab_size"], bias=False)
        tensors = load_file(Path(folder) / "model.safetensors")
        self.ids = [index + offset for index, offset in enumerate(tensors.pop("d2t").tolist())]
        unread = ("t2d", "embed_tokens.weight")
        self.load_state_dict(
            {k.replace("layers.0", "midlayer"): v for k, v in tensors.items() if k not in unread}
        )

    def forward(self, ids, count):
        return [self.ids[row.argmax()] for row in self.logits(ids, count)]

    @torch.no_grad()
    def logits(self, ids, count, forced=()):
        """At each place of a chain. It goes on with the `forced` tokens, and then its own."""
        tapped = self.target.tapped(ids[:-1], self.layers).unbind(1)
        apart = [norm(each) for norm, each in zip(self.fc_norm, tapped, strict=True)]
        states, tokens, rows = self.fc(self.input_norm(torch.cat(apart, dim=-1))), list(ids[1:]), []
        for place in range(count):
            last = self._layer(self.target.tables[0, tokens][None], states[None])[0, -1:]
            rows.append(self.lm_head(self.norm(last))[0])
            tokens.append(forced[place] if place < len(forced) else self.ids[rows[-1].argmax()])
            states = torch.cat(
                [states, self.norm(last) if self.fields.get("norm_output") else last]
            )
        return torch.stack(rows)

    def _layer(self, embedded, states):
        layer, positions = self.midlayer, torch.arange(states.shape[1])
        both = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(states)], dim=-1)
        behind = (positions[:, None] - positions)[None, None]
        mask = (behind >= 0) & (behind < self.window)
        attended = layer.self_attn(both, self.rope(states, positions[None]), attention_mask=mask)[0]
        if self.fields.get("norm_before_residual"):
            states = layer.hidden_norm(states)
        states = states + attended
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
