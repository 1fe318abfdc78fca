"""For `torchrun`: trains the model at the first path under FSDP, and saves it at the second."""

import sys

import torch
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer


def train(model, share):
    batches = torch.randint(256, (3, 4, 12), generator=torch.Generator().manual_seed(0))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for ids in batches[:, share]:
        model(input_ids=ids, labels=ids).loss.backward()
        optimiser.step()
        optimiser.zero_grad()


def main(source, out):
    distributed.init_process_group("gloo")
    model = AutoModelForCausalLM.from_pretrained(
        source, trust_remote_code=True, dtype=torch.float32
    )
    mesh = distributed.init_device_mesh("cpu", (distributed.get_world_size(),))
    tables = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    for module in (*model.model.layers, *tables, model):  # as verl shards a model
        fully_shard(module, mesh=mesh)
    train(model, slice(distributed.get_rank(), None, distributed.get_world_size()))
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if distributed.get_rank() == 0:
        plain = AutoModelForCausalLM.from_pretrained(
            source, trust_remote_code=True, dtype=torch.float32
        )
        plain.load_state_dict(whole)
        plain.save_pretrained(out)
        AutoTokenizer.from_pretrained(source, trust_remote_code=True).save_pretrained(out)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
