"""A trainer that shares the server's memory, and the calls that verl and slime make, in order."""

import pickle
from importlib import import_module

import psutil

from support.parity import assert_matches
from support.reference import Reference
from support.server import generate_body
from support.trainer import PROMPT, Trainer, assert_accepted

SAVER = "--enable-memory-saver"
BACKUP = f"{SAVER} --enable-weights-cpu-backup"
UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater"


def buckets(tensors, count=3):
    items = list(tensors.items())
    return [dict(items[start::count]) for start in range(count)]


def wrapped(tensors, num_ranks=1, dumps=pickle.dumps):
    """As verl sends them: inside the payload, each tensor is pickled once more for each rank."""
    wrapper = import_module(UPDATER).LocalSerializedTensor
    return [
        (name, wrapper(values=[dumps(tensor) for _ in range(num_ranks)]))
        for name, tensor in tensors.items()
    ]


class Colocated(Trainer):
    def call(self, route, **body):
        response = self.server.post(route, body)
        assert response.ok, response.text
        return response

    def release(self, *tags):
        self.call("/release_memory_occupation", tags=tags or None)

    def resume(self, *tags):
        self.call("/resume_memory_occupation", tags=tags or None)

    def check(self, action, **fields):
        return self.server.post("/weights_checker", {"action": action, **fields})

    def from_wrapped(self, tensors, **fields):
        return self.from_payloads([wrapped(tensors, self.num_ranks)] * self.num_ranks, **fields)

    def resident_bytes(self):
        workers = psutil.Process(self.server.process.pid).children(recursive=True)
        return sum(worker.memory_info().rss for worker in workers)

    def assert_refuses(self, *words):
        response = self.server.post("/generate", generate_body(PROMPT, 2))
        assert response.status_code == 503, response.text
        assert all(word in response.text for word in words), response.text

    def assert_answers(self, tensors):
        """A quicker `assert_serves`, with a padded batch."""
        completions = self.server.generate_batch([PROMPT, PROMPT[:9], PROMPT[::3]], 4, 0)
        assert_matches(Reference(self.save(tensors)), completions, self.tolerance)

    def verl_step(self, tensors):
        """Its hybrid mode."""
        self.release("kv_cache", "weights")
        self.resume("weights")
        for bucket in buckets(tensors):
            assert_accepted(self.from_wrapped(bucket))
        self.call("/flush_cache")
        self.resume("kv_cache")

    def slime_step(self, tensors, route="from_bucket"):
        self.call("/flush_cache")
        self.release()
        self.resume("weights")
        self.call("/pause_generation")
        self.call("/flush_cache")
        for bucket in buckets(tensors):
            send = getattr(self, route)
            assert_accepted(send(bucket, flush_cache=False, weight_version=str(self.num_saved)))
        self.call("/continue_generation")
        self.resume("kv_cache", "cuda_graph")

    def checked_slime_start(self, tensors):
        """With --check-weight-update-equal, where the server starts from the trainer's weights."""
        assert_accepted(self.check("snapshot"))
        assert_accepted(self.check("reset_tensors"))
        self.assert_refuses("not whole", "reset_tensors")
        self.slime_step(tensors)
        assert_accepted(self.check("compare"))
