"""A run's budget of time, its progress bar, and Ctrl-C."""

from __future__ import annotations

import signal
import sys
import time
from contextlib import suppress
from types import FrameType

from tqdm import tqdm

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LOG_SECONDS = 30


class Clock:
    """While it is entered, a signal only sets `is_stopped`, so that the run can save its work."""

    def __init__(self, deadline: float, is_shown: bool) -> None:
        self._deadline, self._is_shown, self.signal_number = deadline, is_shown, 0
        self._seconds, self._shown_at, self._phase = max(self.left(), 1), 0.0, ""

    def __enter__(self) -> Clock:
        heeded = [each for each in _SIGNALS if signal.getsignal(each) != signal.SIG_IGN]  # nohup
        self._handlers = {number: signal.signal(number, self._stop) for number in heeded}
        self._bar = tqdm(
            total=self._seconds,
            bar_format="{percentage:3.0f}%|{bar:20}| {desc}",
            disable=not (self._is_shown and sys.stderr.isatty()),
            leave=False,
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    @property
    def is_stopped(self) -> bool:
        return bool(self.signal_number)

    def left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def show(self, doing: str) -> None:
        """A log gets a line at each new phase, and now and then."""
        now, phase = time.monotonic(), doing.partition(":")[0]
        if phase == self._phase and now - self._shown_at < (
            _LOG_SECONDS if self._bar.disable else 1
        ):
            return
        self._shown_at, self._phase = now, phase
        text = f"{tqdm.format_interval(self.left())} left. {doing}"
        if self._bar.disable:
            self.say(text)
        else:
            self._bar.n = self._seconds - self.left()
            self._bar.set_description_str(text)

    def say(self, text: str) -> None:
        if self._is_shown:
            with suppress(OSError):  # the terminal has gone, and the work must still be saved
                tqdm.write(text, file=sys.stderr)

    def _stop(self, number: int, _: FrameType | None) -> None:
        self.signal_number = number
