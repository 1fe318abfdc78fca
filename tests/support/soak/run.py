"""Soaks one server: waves of traffic, with a look at its slots after each."""

import asyncio
import math
import random
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.reference import Reference
from support.soak.client import Client
from support.soak.controls import RELEASES, Controls, draw_actions
from support.soak.judge import Judge
from support.soak.plans import LARGE_PASS_ROWS
from support.soak.references import tolerance
from support.soak.report import Fault, Report
from support.soak.shelf import ADAPTED, REPLACED, Shelf
from support.soak.traffic import RIDER_TOKENS, SQUEEZE_REQUESTS, Traffic
from support.soak.users import (
    DRAFTED,
    DRAFTED_STREAMS,
    FROM_FILES,
    FROM_HOST,
    SECOND_REPLICA,
    WHOLE_CHAINS,
    Users,
)
from support.soak.watchdog import STALL_SECONDS, watch

CONCURRENCY = {"cpu": 24, "cuda": 48}
WAVE_REQUESTS = {"cpu": 160, "cuda": 250}
EVICTED_TOKENS = 36  # more than the longest prompt leaves of the pool, and worth loading back
IDLE_POINTS = "idle points with every slot free or cached"
LARGE_PASSES = f"prefills of over {LARGE_PASS_ROWS} rows"
RIDERS, RIDER_TRIES = "tokens from mixed chunks, at least", 20
EVENTS = f"""requests, finished, streamed, ended by a stop token, fresh prompts, chunked prompts,
retractions, aborts, hang-ups, flushes, flushes asked for under load, echoes, zero-token requests,
grammars, sampled, penalties, top log-probabilities, refusals, turns of plain sessions,
overlapping turns,
aborted turns of sessions, pauses, prompts as embeddings, {IDLE_POINTS}"""


def short_soak(server, num_requests, seed, reference_class=Reference, **options):
    """For tests. Prints the figures, and raises `AssertionError`, with the seed, on any fault."""
    report = Report()
    soak_server(server, report, num_requests, seed, reference_class, **options)
    print(report)
    if problems := [*report.describe_faults(), *report.describe_missing()]:
        raise AssertionError("\n".join([*problems, f"The soak failed with --seed {seed}."]))
    return report


def soak_server(
    server, report, num_requests, seed, reference_class=Reference, *, deadline=math.inf, stall=None
):
    """Leaves the server with the weights that it had, or stops it if it hangs for `stall` s."""

    async def drive(folder, judging):
        async with Client(server) as client:
            run = _Run(client, folder, report, reference_class, judging, seed, deadline)
            client.last_reply = time.monotonic()
            work = run.play(num_requests)
            await watch(work, client, report, stall or STALL_SECONDS[server.device])
            return run

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as judging:
        asyncio.run(drive(Path(folder), judging)).finish()


class _Run:
    def __init__(self, client, folder, report, reference_class, judging, seed, deadline):
        self.client, self.server, self.report = client, client.server, report
        self.seed, self.deadline = seed, deadline
        self.shelf = Shelf(client, folder / "adapters", report)
        self.traffic = Traffic(seed, self.server.info, self.shelf.names)
        self.controls = Controls(client, folder, report)
        self.users = Users(client, self.controls, report)
        references = [reference_class(each) for each in self.controls.folders]
        self.streams = references[0].streams
        self.judge = Judge(self.shelf.references(references), tolerance(self.server), report)
        self.judging, self.verdicts = judging, []  # the reference runs beside the next wave
        self.metrics = _metrics(self.server)
        report.expected |= {*re.split(r",\s", EVENTS), *self.metrics, *self._possible_events()}
        report.of_features = set(self._events_of_features())
        report.expected |= report.of_features

    def _possible_events(self):
        info = self.server.info
        largest = min(info["chunked_prefill_size"], self.traffic.longest_prompt - 2)
        possible = {
            "prefix hits": not info["disable_radix_cache"],
            LARGE_PASSES: self._is_large(1, largest),
            REPLACED: self.shelf.names,
            DRAFTED_STREAMS: info["speculative_algorithm"],
            WHOLE_CHAINS: info["speculative_algorithm"],
            "updates in mid-flight": self.controls.takes_updates,
            "updates in buckets": self.controls.takes_updates and info["pp_size"] == 1,
        }
        return [name for name, holds in possible.items() if holds]

    def _events_of_features(self):
        info = self.server.info
        possible = {
            FROM_HOST: info["enable_hierarchical_cache"],
            FROM_FILES: info["hicache_storage_backend"],
            "hidden states": self.traffic.has_states,
            "turns of streaming sessions": info["enable_streaming_session"],
            RIDERS: self.traffic.has_riders,
            ADAPTED: self.shelf.names,
            DRAFTED: info["speculative_algorithm"],
            RELEASES: info["enable_memory_saver"],
            SECOND_REPLICA: info["dp_size"] > 1,
        }
        return [name for name, holds in possible.items() if holds]

    def _is_large(self, num_requests, num_logged_tokens):
        padding = num_requests * (self.server.info["page_size"] - 1)  # the log counts whole pages
        return (num_logged_tokens - padding) * self.streams > LARGE_PASS_ROWS

    async def play(self, num_requests):
        server, call, events = self.server, self.client.call, self.report.events
        rng = random.Random(f"controls {self.seed}")
        actions = draw_actions(rng, self.controls.takes_updates)
        before = {name: await call(server.metric, *each) for name, each in self.metrics.items()}
        wave_requests = min(WAVE_REQUESTS[server.device], math.ceil(num_requests / 3))
        await self.shelf.load_all()
        for index, wave in enumerate(self.traffic.waves(num_requests, wave_requests)):
            if time.time() > self.deadline:
                break
            for action in (*next(actions), *self.shelf.draw_changes(rng)):
                wave.insert(rng.randint(len(wave) // 3, len(wave)), action)
            await self._play_wave(wave)
            await call(server.assert_idle)
            events[IDLE_POINTS] += 1
            if self.traffic.has_riders:
                await self._noting_faults(self._play_riders())
            self._hand_to_judge()
            if index % 3 == 1:  # the other waves start on a full cache
                await call(server.flush)
                events["flushes"] += 1
                if server.info["hicache_storage_backend"]:
                    await self._noting_faults(self._play_around_a_flush(self.traffic.stored()))
        if server.info["enable_hierarchical_cache"]:
            await self._noting_faults(
                self._play_around_an_eviction(self.traffic.stored(EVICTED_TOKENS))
            )
        if num_requests > SQUEEZE_REQUESTS and not events["retractions"]:
            await self._play_wave(self.traffic.squeeze())  # other traffic can delay a part of one
        for _ in range(RIDER_TRIES if self.traffic.has_riders else 0):
            if not events[RIDERS]:  # on a busy host, the long prompt may arrive too late
                await call(server.assert_idle)
                await self._noting_faults(self._play_riders())
        for name, series in self.metrics.items():
            events[name] = int(await call(server.metric, *series) - before[name])
        if self.controls.loaded:
            await self._noting_faults(self.controls.switch_when_idle())
        await self.shelf.unload_all()
        await call(server.flush)  # the scheduler has outlived its own last count of the slots

    async def _play_wave(self, wave):
        waiting, players = iter(wave), {str: self.controls.act, tuple: self.shelf.replace}

        async def user():
            for item in waiting:
                play = players.get(type(item), self.users.play)
                if time.time() < self.deadline:
                    await self._noting_faults(play(item))

        await asyncio.gather(*(user() for _ in range(CONCURRENCY[self.server.device])))

    async def _play_riders(self):
        """On an idle server, a token that no decode pass made has come from a mixed chunk."""
        series = (self.server.metric, "cuda_graph_passes_total", 'decode_.*pp_rank="0"')
        before = await self.client.call(*series)
        rider, _ = await self.users.play_batch(self.traffic.riders())
        decoded = int(await self.client.call(*series) - before)
        accepted = rider.meta.get("spec_correct_drafts_histogram") or []
        decoded += sum(length * count for length, count in enumerate(accepted))
        self.report.events[RIDERS] += max(RIDER_TOKENS - 1 - decoded, 0)

    async def _play_around_a_flush(self, conversation):
        await self.users.play(conversation)
        await self.client.call(self.server.flush)
        await self.users.play(conversation)

    async def _play_around_an_eviction(self, conversation):
        await self.client.call(self.server.flush)  # so that the host has room for both
        for each in (conversation, self.traffic.evicting(), conversation):
            await self.users.play(each)

    async def _noting_faults(self, work):
        try:
            await work
        except Fault as fault:
            self.report.fault(fault)

    def _hand_to_judge(self):
        for answer in self.users.answers:
            checkpoints = self.controls.checkpoints_for(answer.exchange)
            self.report.events["answers that either checkpoint may give"] += len(checkpoints) - 1
            keys = self.shelf.narrow(checkpoints, answer)
            self.verdicts.append(self.judging.submit(self.judge.weigh, answer, keys))
        self.report.events["answers compared"] += len(self.users.answers)
        self.users.answers.clear()

    def finish(self):
        self._hand_to_judge()  # those of a wave that broke off
        for verdict in self.verdicts:
            verdict.result()
        self.judge.weigh_means()
        prefills = re.findall(r"#new-seq: (\d+), #new-token: (\d+)", self.server.log)
        events = self.report.events
        events[LARGE_PASSES] = sum(self._is_large(*map(int, each)) for each in prefills)
        events[f"requests on {self.server.info['attention_backend']}"] = events["requests"]


def _metrics(server):
    """The events that the server counts, each with its metric and label."""
    metrics = {}
    if not server.info["disable_radix_cache"]:
        metrics["evicted tokens"] = ("evicted_tokens_total",)
    for phase in ("decode", "prefill"):
        if server.device != "cpu" and server.info[f"cuda_graph_backend_{phase}"] != "disabled":
            metrics[f"{phase} graph replays"] = ("cuda_graph_passes_total", f"{phase}_cuda_graph")
    return metrics
