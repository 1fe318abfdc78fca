"""A run: generate, then train. If the disk fills early, it has several such rounds."""

from __future__ import annotations

import asyncio
import gc
import itertools
import shlex
import time

import click
import torch

from scale_seq.drafts import start
from scale_seq.drafts.clock import Clock
from scale_seq.drafts.data import read_rows
from scale_seq.drafts.generation import Generation
from scale_seq.drafts.options import Options
from scale_seq.drafts.prompts import Prompts
from scale_seq.drafts.ranks import Ranks
from scale_seq.drafts.resources import Resources
from scale_seq.drafts.samples import Samples, batches, epochs, group
from scale_seq.drafts.server import Server
from scale_seq.drafts.target import Target
from scale_seq.drafts.training import Trainer
from scale_seq.drafts.unrolling import PASSES
from scale_seq.drafts.work import Record, Work
from scale_seq.errors import ToolError
from scale_seq.models.checks import reporting
from scale_seq.models.rules import checkpoint
from scale_seq.models.source import open_source
from sglang.srt.scale_seq.speculation.drafts.eagle3.formats import Layout

_GENERATING_SHARE = 0.6  # of the time. A token is generated once, and trained on about ten times.
_HELD_OUT = 96  # samples
_CHECKPOINT_SECONDS = 300
_WRITTEN_BYTES_A_SECOND = 3e8
_TOKENIZER_FILES = ("*.json", "*.txt", "*.jinja")


def run(options: Options) -> None:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ToolError("torch finds no GPU. Check the driver, or add --device cpu.")
    ranks, work = Ranks(options.device), Work(options.out)
    try:
        prepared = Run(options, ranks, work)
        with Clock(options.deadline, ranks.is_first) as clock:
            prepared.go(clock)
        if ranks.is_first:
            click.echo(prepared.summary())
    except torch.OutOfMemoryError:
        raise MemoryError from None
    finally:
        work.release()
        ranks.close()


class Run:
    def __init__(self, options: Options, ranks: Ranks, work: Work) -> None:
        """Whatever is refused, is refused before anything is written."""
        self._options, self._ranks, self._work = options, ranks, work
        rows = read_rows(options.data) if options.data else []
        earlier = work.read_record()
        self._target = target = Target(
            open_source(options.model, _TOKENIZER_FILES, takes_plain=False)
        )
        if target.config.labels:
            raise ToolError(f"{options.model} is a classifier. Name a model that generates.")
        with reporting():
            checkpoint.check_tokenizer(target.source.folder)
        self._prompts = Prompts(target.source.folder, rows)
        self._layout, self._given = self._choose_start(earlier)
        self._record = earlier or Record(
            target.fingerprint(), self._layout.fields, start.fingerprint(self._given)
        )
        self._samples = Samples(work.states, target.config.vocab_size)
        held = sum(file.stat().st_size for file in work.states.glob("*.safetensors"))
        self._resources = Resources.check(options, ranks, target, self._layout, held)
        ranks.meet()
        if ranks.is_first:
            work.claim()
            work.write_record(self._record)
        ranks.meet()
        self._samples.refresh()

    def go(self, clock: Clock) -> None:
        self._clock = clock
        while True:
            began = time.monotonic()
            filled_the_disk = self._generate()
            self._end_if_stopped()
            if not self._samples.are_enough():
                raise ToolError(
                    "The model's answers were too few or too short to train on. Give it more "
                    "--minutes, or other prompts with --data."
                )
            took, left = self._ranks.most(time.monotonic() - began, clock.left())
            is_last = not filled_the_disk or left < 3 * took
            self._train(clock.left() if is_last else took)
            gc.collect()
            torch.cuda.empty_cache()
            if is_last:
                return

    def summary(self) -> str:
        record, options, lines = self._record, self._options, []
        for verb, tokens, seconds in (
            ("Generated", record.generated_tokens, record.generating_seconds),
            ("Trained on", record.trained_tokens, record.training_seconds),
        ):
            lines.append(f"{verb} {tokens:,} tokens, {tokens / max(seconds, 1e-3):,.0f} a second.")
        kept_bytes = self._samples.num_bytes + self._work.checkpoint.stat().st_size
        serve = ["python", "-m", "sglang.launch_server", "--model-path", options.model]
        serve += ["--speculative-algorithm", "EAGLE3"]
        serve += ["--speculative-draft-model-path", str(options.out)]
        return "\n".join(
            [
                *lines,
                f"The same command trains further. Else remove {self._work.folder} "
                f"({kept_bytes / 1e9:.1f} GB).",
                f"{self._tokens_a_step:.2f} tokens a step, greedy with chains of {PASSES + 1}, on "
                f"{len(self._samples.held_out())} prompts that it never trained on. Serve it with:",
                shlex.join(serve + ([] if self._ranks.on_gpu else ["--device", "cpu"])),
            ]
        )

    def _choose_start(
        self, earlier: Record | None
    ) -> tuple[Layout, dict[str, torch.Tensor] | None]:
        options, target, work = self._options, self._target, self._work
        if earlier and earlier.model != target.fingerprint():
            raise work.unusable("holds the states of another model")
        if options.init:
            layout, tensors = start.given_draft(options.init, target, options.device)
            if earlier and (earlier.config, earlier.init) != (
                layout.fields,
                start.fingerprint(tensors),
            ):
                raise work.unusable("is of a run that started from another draft")
            return layout, tensors
        if not earlier:
            return start.new_layout(target), None
        if earlier.init and not work.checkpoint.exists():
            raise ToolError("This run began with --init, and has not trained yet. Give that again.")
        return Layout.read(earlier.config, target.config.num_hidden_layers), None

    def _generate(self) -> bool:
        """Returns whether the disk, and not the time, was used up."""
        record, ranks, samples, resources = (
            self._record,
            self._ranks,
            self._samples,
            self._resources,
        )
        left, most_bytes = ranks.most(self._clock.left(), resources.states_bytes)
        # After a run that was stopped, training first gets the time that it is owed.
        whole = record.generating_seconds + record.training_seconds + left
        seconds = _GENERATING_SHARE * whole - record.generating_seconds
        if not samples.are_enough():
            seconds = left
        elif min(seconds, _GENERATING_SHARE * left) < record.start_seconds:
            return False
        ranks.meet()
        if ranks.is_first:
            rate = record.generated_tokens / max(record.generating_seconds, 1)
            expected = rate * min(seconds, _GENERATING_SHARE * left) * resources.token_bytes
            samples.make_room(most_bytes - expected, record.trained_until)
        self._look_again()
        room_tokens = (most_bytes - samples.num_bytes) / resources.token_bytes / ranks.size
        num_held_out = -((len(samples.held_out()) - _HELD_OUT) // ranks.size)
        began, layers = time.monotonic(), self._layout.tapped_layers
        server = Server(self._options, ranks, self._target, self._work, layers)
        generation = Generation(
            server, self._prompts, samples, self._clock, room_tokens, num_held_out
        )
        try:
            asyncio.run(generation.run(_GENERATING_SHARE, seconds))
        finally:
            server.stop()
        took, busy, filled = ranks.most(
            time.monotonic() - began, generation.seconds, generation.filled_the_disk
        )
        ranks.add_up([tokens := torch.tensor(generation.num_tokens)])
        record.start_seconds = took - busy
        record.generating_seconds += busy
        record.generated_tokens += int(tokens)
        if ranks.is_first:
            self._work.write_record(record)
        self._look_again()
        return bool(filled)

    def _train(self, seconds: float) -> None:
        ranks, record, size = self._ranks, self._record, self._resources.batch_tokens
        self._clock.show("Training")
        closing = 1.5 * self._resources.checkpoint_bytes / _WRITTEN_BYTES_A_SECOND
        end = time.monotonic() + seconds - closing
        trainer, samples = self._load_trainer(), self._samples.training()
        groups = itertools.islice(
            epochs(samples, size, trainer.num_steps), ranks.rank, None, ranks.size
        )
        began = counted_at = saved_at = time.monotonic()
        progress = 0.0
        for batch in batches(groups, ranks.device):
            trainer.step(batch, progress)
            now = time.monotonic()
            progress, is_stopped = ranks.most(
                (now - began) / max(end - began, 1e-3), self._clock.is_stopped
            )
            record.trained_tokens += len(batch.answer_rows) * ranks.size
            record.training_seconds, counted_at = record.training_seconds + now - counted_at, now
            self._clock.show(f"Training: {record.trained_tokens:,} tokens")
            if is_stopped or progress >= 1:
                break
            if now - saved_at > _CHECKPOINT_SECONDS:
                self._save(trainer)
                saved_at = time.monotonic()
        if not is_stopped:
            record.trained_until = max(sample.saved_at for sample in samples)
        self._save(trainer)
        self._end_if_stopped()
        if ranks.is_first:
            self._publish(trainer)
        ranks.meet()

    def _load_trainer(self) -> Trainer:
        layout, target, saved = self._layout, self._target, self._work.read_checkpoint()
        tensors = saved["tensors"] if saved else self._given
        if tensors is None:
            tensors = start.new_tensors(layout, target, self._samples.token_counts)
        trainer = Trainer(layout, tensors, target, self._ranks, bool(self._record.init))
        if saved:
            trainer.resume(saved)
        return trainer

    def _save(self, trainer: Trainer) -> None:
        if self._ranks.is_first:
            self._work.replace(self._work.checkpoint, trainer.save)
            self._work.write_record(self._record)

    def _publish(self, trainer: Trainer) -> None:
        tensors = trainer.tensors()
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise self._work.unusable("holds a draft whose weights are not finite")
        held_out = batches(
            group(self._samples.held_out(), self._resources.batch_tokens), self._ranks.device
        )
        counts = [count for batch in held_out for count in trainer.accepted(batch)]
        self._tokens_a_step = 1 + sum(counts) / max(len(counts), 1)
        self._work.publish(self._layout.fields, self._layout.to_stored(tensors))

    def _look_again(self) -> None:
        """At the files, while no rank changes them."""
        self._ranks.meet()
        self._samples.refresh()
        self._ranks.meet()

    def _end_if_stopped(self) -> None:
        if number := int(self._ranks.most(self._clock.signal_number)[0]):
            self._clock.say(f"Stopped. The same command goes on from {self._work.folder}.")
            raise SystemExit(128 + number)
