"""The reference: stock transformers Qwen3 over the interleaved rows, in float32, on the CPU."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import Qwen3ForCausalLM

from support.checkpoints import body_config, table_name


class Reference:
    def __init__(self, folder):
        config = json.loads((Path(folder) / "config.json").read_text())
        tensors = {}
        for file in Path(folder).glob("*.safetensors"):
            tensors |= {name: tensor.float() for name, tensor in load_file(file).items()}
        self.streams = config.get("scale_seq_times", 0) + 1
        extra = [tensors.pop(table_name(stream)) for stream in range(1, self.streams)]
        self.tables = torch.stack([tensors[table_name(0)], *extra])
        tensors.setdefault("lm_head.weight", tensors[table_name(0)])
        self.model = Qwen3ForCausalLM(body_config(config)).float().eval()
        self.model.load_state_dict(tensors)
        self.model.model.rotary_emb.inv_freq /= config.get("scale_seq_position_scale") or 1

    def rows(self, ids):
        """The rows' embeddings [tokens, n, hidden] and positions [tokens, n]."""
        embeddings = self.tables[:, ids].transpose(0, 1)
        return embeddings, torch.arange(len(ids) * self.streams).view(len(ids), self.streams)

    @torch.no_grad()
    def states(self, ids):
        """The final hidden state of each token's last row: [tokens, hidden]."""
        embeddings, positions = self.rows(ids)
        states = self.model.model(
            inputs_embeds=embeddings.flatten(0, 1)[None],
            position_ids=positions.flatten()[None],
            # Without a mask, a gap in the positions would be read as the start of a new sequence.
            attention_mask=torch.ones(1, positions.numel()),
        ).last_hidden_state
        return states.view(embeddings.shape)[:, -1]

    @torch.no_grad()
    def tapped(self, ids, layers):
        """The last rows as they enter these layers, or the final norm: [tokens, layers, hidden]."""
        body, seen = self.model.model, []
        hooks = [
            module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
            for module in (*body.layers, body.norm)
        ]
        self.states(ids)
        for hook in hooks:
            hook.remove()
        return torch.stack([seen[index][self.streams - 1 :: self.streams] for index in layers], 1)

    @torch.no_grad()
    def distributions(self, ids):
        """Row p holds the log-probabilities of the token after position p."""
        return self.model.lm_head(self.states(ids)).log_softmax(-1)

    def logprobs(self, ids):
        """The log-probability of each token but the first."""
        return self.distributions(ids)[torch.arange(len(ids) - 1), ids[1:]]


class SwappedStreams(Reference):
    """A fault: two streams change places. The first two are the hardest to notice."""

    def rows(self, ids):
        embeddings, positions = super().rows(ids)
        return embeddings[:, [1, 0, *range(2, self.streams)]], positions


class ShiftedPositions(Reference):
    """A fault: the second half's positions are one too high. RoPE cannot see a shift of all."""

    def rows(self, ids):
        embeddings, positions = super().rows(ids)
        positions[len(ids) // 2 :] += 1
        return embeddings, positions


class DroppedRow(Reference):
    """A fault: each token loses its first row."""

    def rows(self, ids):
        embeddings, positions = super().rows(ids)
        return embeddings[:, 1:], positions[:, 1:]
