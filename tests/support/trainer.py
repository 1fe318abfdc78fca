"""The trainer's side of a weight update, and the checks that every kind of server must pass."""

import base64
import contextlib
import json
import pickle
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import torch.distributed as dist

from support.checkpoints import make_tensors, table_name, write_files
from support.parity import assert_matches, gap, random_prompt
from support.reference import Reference

PROMPT = random_prompt(random.Random("updates"), 70)  # more than a page of any server


class Trainer:
    """Makes new weights for a server's model, and sends them."""

    def __init__(self, server, folder, tolerance):
        self.server, self.folder, self.tolerance = server, folder, tolerance
        self.config = json.loads((server.model / "config.json").read_text())
        self.last_table = table_name(self.config.get("scale_seq_times", 0))
        self.num_ranks = server.info["tp_size"] * server.info["pp_size"]
        self.num_saved = 0
        self.group = self._session = None

    def tensors(self, seed):
        return make_tensors(self.config, seed)

    def save(self, tensors, **config):
        self.num_saved += 1
        return write_files(self.folder / f"step-{self.num_saved}", self.config | config, tensors)

    def from_disk(self, tensors, **fields):
        return self.from_path(self.save(tensors), **fields)

    def from_path(self, path, **fields):
        return self.server.post("/update_weights_from_disk", {"model_path": str(path), **fields})

    def from_tensors(self, tensors, **fields):
        return self.from_payloads([list(tensors.items())] * self.num_ranks, **fields)

    def from_bucket(self, tensors, **fields):
        bucket = flatten(tensors)
        payload = {"flattened_tensor": bucket.flattened_tensor, "metadata": bucket.metadata}
        payloads = [payload] * self.num_ranks
        return self.from_payloads(payloads, load_format="flattened_bucket", **fields)

    def from_payloads(self, payloads, **fields):
        return self.from_pickles(map(pickle.dumps, payloads), **fields)

    def from_pickles(self, pickles, **fields):
        texts = [base64.b64encode(data).decode() for data in pickles]
        with self.session():
            body = {"serialized_named_tensors": texts, **fields}
            return self.server.post("/update_weights_from_tensor", body)

    def from_group(self, tensors, **fields):
        return self._broadcast(tensors, list(tensors.values()), fields)

    def from_group_bucket(self, tensors, **fields):
        fields["load_format"] = "flattened_bucket"
        return self._broadcast(tensors, [flatten(tensors).flattened_tensor], fields)

    def _broadcast(self, tensors, messages, fields):
        self.group = self.group or self._join()
        body = {
            "names": list(tensors),
            "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
            "shapes": [list(tensor.shape) for tensor in tensors.values()],
            "group_name": self.group_name,
        }
        with self.session(), ThreadPoolExecutor(1) as pool:
            route = "/update_weights_from_distributed"
            response = pool.submit(self.server.post, route, body | fields)
            for message in messages:
                self.group.broadcast(message, 0).wait()
            return response.result()

    def _join(self):
        from sglang.srt.utils import init_custom_process_group

        listener = socket.create_server(("127.0.0.1", 0))
        port, size = listener.getsockname()[1], 1 + self.num_ranks * self.server.info["dp_size"]
        self.group_name = f"trainer-{port}"
        store = dist.TCPStore(
            "127.0.0.1",
            port,
            size,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        both = {"backend": "gloo", "world_size": size, "group_name": self.group_name}
        body = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, **both}
        with ThreadPoolExecutor(1) as pool:
            response = pool.submit(self.server.post, "/init_weights_update_group", body)
            store = dist.PrefixStore(self.group_name, store)
            timeout = timedelta(seconds=120)
            group = init_custom_process_group(store=store, rank=0, timeout=timeout, **both)
            assert response.result().ok, response.result().text
        return group

    @contextlib.contextmanager
    def session(self):
        """Newer releases want an update between these two calls. Older ones lack the routes."""
        if self._session:
            yield self._session
            return
        begun = self.server.post("/begin_weight_update", {})
        assert begun.status_code in (200, 404) or "Hidden Decoding" in begun.text
        self._session = session = SimpleNamespace(is_open=begun.ok, end=None)
        try:
            yield session
        finally:
            self._session = None
            if begun.ok:
                session.end = self.server.post("/end_weight_update", {})
                assert session.end.ok or "Hidden Decoding" in session.end.text

    def start_from(self, seed):
        """Serve known weights, with the prompt cached under them."""
        tensors = self.tensors(seed)
        assert_accepted(self.from_disk(tensors))
        self.server.generate(PROMPT, 1)
        return tensors

    def assert_serves(self, tensors, instead_of=None):
        """Returns how many of the prompt's tokens came from the cache."""
        reference = Reference(self.save(tensors))
        continued = self.server.generate(PROMPT, 6, score_from=-1)
        scored = self.server.generate_batch([PROMPT[:40], PROMPT[40:], PROMPT[::3]], 6)
        assert_matches(reference, [continued, *scored], self.tolerance)
        if instead_of is not None:
            assert not gap(Reference(self.save(instead_of)), scored).within(self.tolerance)
        return continued.meta["cached_tokens"]

    def check_update(self, route):
        """All weights change, and nothing that was cached under the old ones is reused."""
        old, new = self.start_from(1), self.tensors(2)
        assert_accepted(getattr(self, route)(new))
        assert self.assert_serves(new, instead_of=old) == 0

    def check_misshapen_table(self, route):
        """The bad table comes last, after tensors that a careless loader would have copied."""
        old, new = self.start_from(1), self.tensors(2)
        new[self.last_table] = new.pop(self.last_table)[:-1].clone()
        assert_rejected(getattr(self, route)(new), f"{self.last_table} has shape")
        assert self.assert_serves(old) > 0


def flatten(tensors):
    from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

    return FlattenedTensorBucket(named_tensors=list(tensors.items()))


def assert_accepted(response):
    assert response.ok, response.text
    assert response.json()["success"]


def assert_rejected(response, cause):
    assert response.status_code == 400, response.text
    message = response.json()["message"]
    assert cause in message
    assert message.endswith("The old weights are still serving.")
    assert "partial" not in message
