"""A trainer on the same card: the memory saver, and weights that arrive through CUDA IPC."""

import importlib.util
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import zmq
from torch.multiprocessing.reductions import reduce_tensor

from support import drafts
from support.checkpoints import table_name
from support.colocated import BACKUP, SAVER, Colocated, buckets, wrapped
from support.fleet import GPU_FLAGS, Setup, serving
from support.fp8 import FP8, round_weights
from support.parity import BFLOAT16, assert_matches, random_prompt
from support.partial_rollouts import assert_old_then_new, paused_in_mid_flight
from support.reference import Reference
from support.server import ADMIN, Server
from support.speculation import ALWAYS, accepted, prompt_of_words
from support.trainer import assert_accepted, flatten

pytestmark = pytest.mark.gpu

STREAMS, CYCLES, MIB = 4, 50, 2**20
EXTRA_TABLES = [table_name(stream) for stream in range(1, STREAMS)]
POOL = "--max-total-tokens 65536"  # 512 MiB
WIDE = {"vocab_size": 32768}  # 8 MiB a table, as the card counts memory in steps of 2
ON_CARD = {"SGLANG_SCALE_SEQ_TABLES": "device"}
OF_SLIME = {"SGLANG_MEMORY_SAVER_CUDA_GRAPH": "true", "SGLANG_SCALE_SEQ_CASCADE": "on"}

VERL = Setup("verl", STREAMS, f"{SAVER} {POOL}", ADMIN, WIDE)
SLIME = Setup("slime", STREAMS, f"{SAVER} {POOL}", ADMIN | ON_CARD | OF_SLIME, WIDE)
BACKED_UP = Setup("backed-up", STREAMS, f"{BACKUP} {POOL}", ADMIN | ON_CARD, WIDE)


def share(value):
    """A CUDA tensor is pickled as a handle."""
    return bytes(ForkingPickler.dumps(value))


class OnCard(Colocated):
    def from_wrapped(self, tensors, **fields):
        on_card = {name: tensor.cuda() for name, tensor in tensors.items()}
        torch.cuda.synchronize()
        return self.from_pickles([share(wrapped(on_card, dumps=share))], **fields)

    def from_bucket(self, tensors, **fields):
        bucket = flatten({name: tensor.cuda() for name, tensor in tensors.items()})
        torch.cuda.synchronize()
        payload = {"flattened_tensor": bucket.flattened_tensor, "metadata": bucket.metadata}
        response = self.from_pickles([share(payload)], load_format="flattened_bucket", **fields)
        bucket.flattened_tensor.zero_()  # a trainer refills it at once
        return response

    def from_engine(self, tensors):
        """As checkpoint-engine's parameter server sends them: bucket by bucket, in one buffer."""
        address = f"ipc://@checkpoint-engine-test-{self.server.port}-{time.monotonic_ns()}"
        body = {"zmq_handles": {f"GPU-{torch.cuda.get_device_properties(0).uuid}": address}}
        buffer = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
        with zmq.Context() as context, context.socket(zmq.REQ) as socket:
            socket.rcvtimeo = socket.sndtimeo = 60_000
            socket.linger = 1000
            socket.bind(address)

            def ask(message):
                socket.send_pyobj(message)
                return socket.recv()

            with ThreadPoolExecutor(1) as pool:
                response = pool.submit(self.server.post, "/update_weights_from_ipc", body)
                assert ask(reduce_tensor(buffer)) == b""
                for bucket in buckets(tensors):
                    if ask(pack(bucket, buffer)):
                        socket.send_pyobj(RuntimeError("a worker has failed"))
                        return response.result()
                assert [ask(None), ask(None)] == [b"", b""]
                return response.result()


def pack(tensors, buffer):
    entries, offset = [], 0
    for name, tensor in tensors.items():
        buffer[offset : offset + tensor.nbytes] = tensor.flatten().view(torch.uint8)
        entries.append(
            {"name": name, "shape": tensor.shape, "dtype": tensor.dtype, "offset": offset}
        )
        offset += tensor.nbytes
    torch.cuda.synchronize()
    return entries


def freed_by(action):
    before = torch.cuda.mem_get_info()[0]
    action()
    return torch.cuda.mem_get_info()[0] - before


@pytest.fixture
def trainer(served, tmp_path):
    return OnCard(served[0], tmp_path, BFLOAT16)


@pytest.fixture
def quiet_card(fleet, served):
    """Free memory is known only for the whole card, so no other server may be starting."""
    for server in fleet.running.values():
        with suppress(RuntimeError):  # its own tests will say why
            server.wait()


@serving(VERL, SLIME, BACKED_UP)
def test_a_release_frees_the_card(served, trainer, quiet_card):
    old, server = trainer.start_from(1), trainer.server
    pool_bytes = server.pool_tokens * STREAMS * 2 * 2 * 2 * 128 * 2
    on_host = "pinned host memory" in server.log
    tables = {table_name(0), *EXTRA_TABLES} if on_host else set()
    weight_bytes = sum(tensor.nbytes for name, tensor in old.items() if name not in tables)
    server.flush()
    tags = ("kv_cache", "weights", "cuda_graph")
    freed = {tag: freed_by(lambda tag=tag: trainer.release(tag)) for tag in tags}
    trainer.assert_refuses("is released")
    trainer.resume()
    print(freed, pool_bytes, weight_bytes)
    assert freed["kv_cache"] >= 0.95 * pool_bytes
    assert freed["weights"] >= 0.95 * weight_bytes
    if "SGLANG_MEMORY_SAVER_CUDA_GRAPH" in server.log:
        assert freed["cuda_graph"] > 0

    if not server.info["enable_weights_cpu_backup"]:
        trainer.assert_refuses("not whole")
        body = {name: tensor for name, tensor in old.items() if name not in EXTRA_TABLES}
        assert_accepted(trainer.from_bucket(body))
        if not on_host:
            trainer.assert_refuses(*EXTRA_TABLES)
            assert_accepted(trainer.from_wrapped({name: old[name] for name in EXTRA_TABLES}))
    assert trainer.assert_serves(old) == 0


@serving(VERL, SLIME)
def test_the_checker(served, trainer):
    old = trainer.start_from(1)
    trainer.checked_slime_start(old)
    trainer.assert_answers(old)
    name = EXTRA_TABLES[-1]
    assert_accepted(trainer.from_bucket({name: old[name] + 1}))
    assert trainer.check("compare").json()["message"].endswith(f"the snapshot: {name}.")


@serving(VERL, SLIME)
def test_cycles_match_the_reference_and_do_not_grow(served, trainer, quiet_card):
    server, rng = trainer.server, random.Random("cycles")
    step = trainer.verl_step if "pinned host memory" in server.log else trainer.slime_step
    weights = [trainer.tensors(seed) for seed in (1, 2, 3)]
    references = [Reference(trainer.save(tensors)) for tensors in weights]
    stem = random_prompt(rng, 40)  # more than a page, so that the batch may cascade
    prompts = [stem + random_prompt(rng, size) for size in (1, 3, 6)]
    replays, free, resident = server.graph_replays()[0], [], []
    for cycle in range(CYCLES):
        step(weights[cycle % 3])
        first = server.generate(stem, 1)
        completions = server.generate_batch(prompts, 4, score_from=-1)
        assert_matches(references[cycle % 3], [first, *completions], BFLOAT16)
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
        free.append(torch.cuda.mem_get_info()[0] // MIB)
        resident.append(trainer.resident_bytes() // MIB)
    print(f"MiB free on the card: {free}\nMiB resident on the host: {resident}")
    assert server.graph_replays()[0] > replays
    # The first cycles load kernels. A set of weights takes 41 MiB.
    assert max(free[10:15]) - max(free[-5:]) <= 8
    assert min(resident[-5:]) - min(resident[10:15]) <= 32


@serving(VERL)
@pytest.mark.skipif(
    not importlib.util.find_spec("checkpoint_engine"), reason="checkpoint-engine is not installed"
)
def test_the_checkpoint_engine(served, trainer):
    trainer.check_update("from_engine")
    new = trainer.tensors(3)
    last = list(buckets(new)[-1])[-1]
    response = trainer.from_engine(new | {last: new[last][1:].clone()})
    assert (response.status_code, "not whole" in response.text) == (400, True), response.text
    trainer.assert_refuses("an update that failed midway")
    assert_accepted(trainer.from_engine(new))
    trainer.assert_answers(new)


class Drafted(Setup):
    def start(self, folder):
        model = drafts.write_target(folder / "model", self.streams, num_hidden_layers=4)
        flags = f"{GPU_FLAGS} {self.flags} {drafts.prepare('EAGLE3', folder / 'draft')}"
        return Server(model, folder, flags, device="cuda", env=self.env)


RECIPE = Drafted("fp8-eagle3", STREAMS, f"{SAVER} {POOL} --quantization fp8", ADMIN | ALWAYS)


@serving(RECIPE)
def test_cycles_in_fp8_with_a_draft(served, trainer, quiet_card):
    server, rng, free = trainer.server, random.Random("recipe"), []
    weights = [drafts.make_tensors(trainer.config, seed) for seed in (1, 2, 3)]
    references = [round_weights(Reference(trainer.save(tensors))) for tensors in weights]
    prompts = [prompt_of_words(rng, size) for size in (5, 20, 40)]
    for cycle in range(20):
        trainer.verl_step(weights[cycle % 3])
        completions = server.generate_batch(prompts, 24)
        assert_matches(references[cycle % 3], completions, FP8)
        assert max(accepted(completions)) > 0
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
        free.append((torch.cuda.mem_get_info()[0] // MIB, trainer.resident_bytes() // MIB))
    print(f"MiB free on the card, and resident on the host: {free}")
    (card_then, host_then), (card_now, host_now) = (
        zip(*part, strict=True) for part in (free[4:8], free[-4:])
    )
    assert max(card_then) - max(card_now) <= 8 and min(host_now) - min(host_then) <= 32


@serving(RECIPE)
def test_partial_rollouts_in_fp8_with_a_draft(served, trainer):
    old, new = (drafts.make_tensors(trainer.config, seed) for seed in (1, 2))
    trainer.verl_step(old)
    running = paused_in_mid_flight(trainer)
    trainer.verl_step(new)
    trainer.call("/continue_generation")
    references = [round_weights(Reference(trainer.save(tensors))) for tensors in (old, new)]
    for each in running:
        assert_old_then_new(each.result(), *references, FP8)
