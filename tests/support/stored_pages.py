"""Servers that keep pages of KV in one folder, and what they must show on any device."""

import random
from pathlib import Path

from support import cpu_host_cache
from support.embeds import PLACEHOLDER, SoftClient
from support.parity import assert_matches, random_prompt
from support.reference import Reference
from support.server import ADMIN
from support.trainer import Trainer, assert_accepted

PAGE, PAGES = 16, 6
STORED = PAGE * PAGES
FILES = (
    "--hicache-storage-backend file --hicache-storage-prefetch-policy wait_complete "
    '--hicache-storage-backend-extra-config {"prefetch_threshold":1}'
)
FLAGS = f"--enable-hierarchical-cache --hicache-ratio 2 {FILES} --page-size {PAGE}"
ON_CPU = {"SGLANG_TEST_PRELUDE": cpu_host_cache.__file__}
FOLDER = "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"


def environment(folder, device):
    return {FOLDER: str(folder), **ADMIN, **(ON_CPU if device == "cpu" else {})}


def prompt_named(name):
    return random_prompt(random.Random(name), STORED + 5)


class Store:
    """One server's view of the folder."""

    def __init__(self, server, folder, tolerance, reference=None):
        self.server, self.folder, self.tolerance = server, Path(folder), tolerance
        self.reference = reference or Reference(server.model)

    @property
    def files(self):
        return set(self.folder.glob("*.bin"))

    def fetched(self, prompt, new_tokens=10, **fields):
        """How many tokens came from files. The answer must be right, and its pages get stored."""
        completion = self.server.generate(prompt, new_tokens, score_from=-1, **fields)
        assert_matches(self.reference, [completion], self.tolerance)
        assert self.server.flushes_within(30), "the writes do not end"
        details = completion.meta["cached_tokens_details"] or {}
        assert details.get("storage", 0) == completion.meta["cached_tokens"]
        return completion.meta["cached_tokens"]

    def first_and_second(self, prompt, **fields):
        return [self.fetched(prompt, **fields) for _ in range(2)]

    def store(self, prompt):
        """The files that the prompt adds."""
        before = self.files
        assert self.fetched(prompt) == 0
        return self.files - before


def check_keys(store):
    """Tenants and embeddings, whose tokens may be the same."""
    prompt = prompt_named("keys")
    for key in (None, "a", "b"):
        assert store.first_and_second(prompt, extra_key=key) == [0, STORED]
    for salt, key in (("a", None), ("b", None), ("ab", "c"), ("a", "bc")):
        assert store.first_and_second(prompt, cache_salt=salt, extra_key=key) == [0, STORED]
    client = SoftClient(store.server)
    soft = Store(client, store.folder, store.tolerance, client.reference)
    for name in ("soft", "other soft"):
        assert soft.first_and_second(prompt_named(name)) == [0, STORED]
    assert store.fetched([PLACEHOLDER] * len(prompt)) == 0


DAMAGES = {
    "cut off": lambda content, _: content[: len(content) // 2],
    "one byte short": lambda content, _: content[:-1],
    "empty": lambda *_: b"",
    "zeros in its middle": lambda content, _: content[:512] + bytes(512) + content[1024:],
    "another page": lambda _, other: other,
}


def check_damage(store, damage):
    """The pages before a damaged one are used, and the page is stored again."""
    prompt, num_ranks = prompt_named(damage), store.server.info["tp_size"]
    early = store.store(prompt[: 2 * PAGE + 1])
    before = store.files
    assert store.fetched(prompt[: 3 * PAGE + 1]) == 2 * PAGE
    third = store.files - before
    assert (len(early), len(third)) == (2 * num_ranks, num_ranks)
    assert store.first_and_second(prompt) == [3 * PAGE, STORED]
    file = max(third, key=lambda file: file.name[::-1])  # one rank's
    file.write_bytes(DAMAGES[damage](file.read_bytes(), min(early).read_bytes()))
    first, second = store.first_and_second(prompt)
    # In sglang, the rank that meets the damage stops the others, however few pages they have read.
    assert first in ((2 * PAGE,) if num_ranks == 1 else (0, PAGE, 2 * PAGE))
    assert second == STORED
    assert f"{file.name} is damaged" in store.server.log


def check_updates(store, folder):
    """Each set of weights has pages of its own, which are still there when it comes back."""
    prompt, trainer = prompt_named("updates"), Trainer(store.server, folder, store.tolerance)
    assert store.first_and_second(prompt) == [0, STORED]
    name = "model.layers.0.mlp.up_proj.weight"
    new = trainer.tensors(0)
    new[name][-8:] *= 2  # rows that only the last rank holds
    updated = Store(store.server, store.folder, store.tolerance, Reference(trainer.save(new)))
    assert_accepted(trainer.from_tensors({name: new[name]}))
    assert updated.first_and_second(prompt) == [0, STORED]
    assert_accepted(trainer.from_path(store.server.model))
    assert store.fetched(prompt) == STORED


def check_update_without_a_flush(store, folder):
    """Pages computed on top of older KV belong to neither set of weights."""
    server, prompt = store.server, prompt_named("no flush")
    trainer = Trainer(server, folder, store.tolerance)
    path = trainer.save(trainer.tensors(3))
    server.generate(prompt[: 2 * PAGE + 1], 1)
    assert_accepted(trainer.from_path(path, flush_cache=False))
    before = store.files
    assert server.generate(prompt, 4, score_from=-1).meta["cached_tokens"] == 2 * PAGE
    server.flush()
    assert store.files == before
    updated = Store(server, store.folder, store.tolerance, Reference(path))
    assert updated.first_and_second(prompt) == [0, STORED]
    assert_accepted(trainer.from_path(server.model))
    assert store.fetched(prompt) == 2 * PAGE
