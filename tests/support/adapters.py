"""Tiny random LoRA adapters in PEFT's format, written without PEFT, and their references."""

import base64
import copy
import json
import pickle
import random
from dataclasses import dataclass

import torch
from safetensors.torch import save_file
from torch import nn

from support import scenarios
from support.checkpoints import WEIGHT_STD, write_checkpoint
from support.parity import assert_matches, gap, random_prompt
from support.reference import Reference

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_CHANGE_STD = 0.4 * WEIGHT_STD  # of an adapted weight


@dataclass(frozen=True)
class Adapter:
    rank: int
    targets: tuple = PROJECTIONS
    seed: int = 0

    @property
    def settings(self):
        fields = {"r": self.rank, "lora_alpha": 2 * self.rank, "target_modules": list(self.targets)}
        return {"peft_type": "LORA", **fields}

    def _factors(self, reference):
        """A module's name, A and B. They are exact in bfloat16."""
        generator = torch.Generator().manual_seed(1000 * self.seed + self.rank)
        std = (_CHANGE_STD / 2 / self.rank**0.5) ** 0.5
        for name, module in list(reference.model.named_modules()):
            if name.endswith(self.targets):
                shapes = (self.rank, module.in_features), (module.out_features, self.rank)
                pair = (std * torch.randn(shape, generator=generator) for shape in shapes)
                yield name, *(factor.bfloat16().float() for factor in pair)

    def tensors(self, model):
        return {
            f"base_model.model.{name}.lora_{letter}.weight": factor
            for name, *pair in self._factors(Reference(model))
            for letter, factor in zip("AB", pair, strict=True)
        }

    def write(self, model, folder):
        return write_files(folder, self.settings, self.tensors(model))

    def merge(self, reference):
        for name, a, b in self._factors(reference):
            reference.model.get_submodule(name).weight.data += 2 * b @ a
        return reference

    def put_beside(self, reference):
        """For quantised weights and inputs, of which the adapter sees neither."""
        for name, a, b in self._factors(reference):
            base = reference.model.get_submodule(name)
            reference.model.set_submodule(name, _Beside(base, 2 * b @ a))
        return reference


class _Beside(nn.Module):
    def __init__(self, base, change):
        super().__init__()
        self.base, self.change = base, change

    def forward(self, inputs):
        return self.base(inputs) + inputs @ self.change.T


AT_START = {"thin": Adapter(3), "wide": Adapter(24), "some": Adapter(8, ("v_proj", "up_proj"))}
NAMES = [None, *AT_START]


def write_files(folder, settings, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def prepare(model):
    """Write `AT_START` beside the model. Returns the flags, with a slot for each and the base."""
    paths = [f"{name}={each.write(model, model.parent / name)}" for name, each in AT_START.items()]
    return f"--lora-paths {' '.join(paths)} --max-loras-per-batch {len(NAMES)}"


def load(server, name, path, **fields):
    return server.post("/load_lora_adapter", {"lora_name": name, "lora_path": str(path), **fields})


def load_payloads(server, name, settings, payloads, **fields):
    """One payload a rank."""
    texts = [base64.b64encode(pickle.dumps(payload)).decode() for payload in payloads]
    body = {"lora_name": name, "config_dict": settings, "serialized_named_tensors": texts}
    return server.post("/load_lora_adapter_from_tensors", body | fields)


def unload(server, name):
    return server.post("/unload_lora_adapter", {"lora_name": name})


def _name_for(ids):
    return NAMES[ids[0] % len(NAMES)]


class Mixed:
    """The references of `NAMES`, of which a prompt's first token picks one."""

    def __init__(self, base, attach=Adapter.merge):
        adapted = {name: attach(each, copy.deepcopy(base)) for name, each in AT_START.items()}
        self.by_name = {None: base, **adapted}

    def logprobs(self, ids):
        return self.by_name[_name_for(ids)].logprobs(ids)

    def distributions(self, ids):
        return self.by_name[_name_for(ids)].distributions(ids)


def mixing(server):
    """The server, with each prompt sent to the adapter that `Mixed` picks for it."""

    def post(route, body=None, **options):
        if route == "/generate":
            ids = body["input_ids"]
            names = list(map(_name_for, ids)) if isinstance(ids[0], list) else _name_for(ids)
            body = body | {"lora_path": names}
        return server.post(route, body, **options)

    mixed = copy.copy(server)
    mixed.post = post
    return mixed


class AtStart:
    """Makes a `fleet.Setup` start with the adapters."""

    def start(self, folder):
        self.flags += f" {prepare(write_checkpoint(folder / 'model', self.streams, **self.config))}"
        return super().start(folder)

    def reference(self, server):
        return Mixed(Reference(server.model))


def check_a_trainers_step(trainer):
    """The memory is released, and the base comes back with other weights."""
    tensors = trainer.tensors(1)
    trainer.verl_step(tensors)
    updated = Mixed(Reference(trainer.save(tensors)))
    scenarios.check(scenarios.batch, mixing(trainer.server), updated, trainer.tolerance)


def check_no_kv_is_shared(server, mixed, tolerance):
    """One prefix under every adapter. Each computes it once, and then all decode in one batch."""
    server.flush()
    rng, page = random.Random("apart"), server.info["page_size"]
    shared = random_prompt(rng, 64)
    for name in NAMES:
        assert server.generate(shared, 1, -1, lora_path=name).meta["cached_tokens"] == 0
    names = NAMES * 2
    prompts = [[*shared, index] for index in range(len(names))]
    completions = server.generate_batch(prompts, 12, -1, lora_path=names)
    assert {c.meta["cached_tokens"] for c in completions} == {64 // page * page}
    for place, name in enumerate(NAMES):
        own = completions[place :: len(NAMES)]
        assert_matches(mixed.by_name[name], own, tolerance)
        assert not gap(mixed.by_name[NAMES[place - 1]], own).within(tolerance)
    server.assert_idle()


def check_more_adapters_than_slots(server, folder, tolerance):
    """They are loaded while it serves, and a slot passes from a high rank to a low one and back."""
    adapters = [Adapter(17, seed=1), Adapter(2, ("k_proj",)), Adapter(16, ("down_proj", "o_proj"))]
    later = {f"later-{index}": each for index, each in enumerate(adapters)}
    for name, each in later.items():
        response = load(server, name, each.write(server.model, folder / name))
        assert response.ok, response.text
    rng, everyone = random.Random("slots"), AT_START | later
    for _ in range(2):
        names = rng.sample(list(everyone), len(everyone))
        prompts = [random_prompt(rng, rng.randint(5, 20)) for _ in names]
        completions = server.generate_batch(prompts, 6, lora_path=names)
        for name, completion in zip(names, completions, strict=True):
            assert_matches(everyone[name].merge(Reference(server.model)), [completion], tolerance)
    for name in later:
        assert unload(server, name).ok
