"""Ends a round whose server has died or stopped answering, and says what was in flight."""

import asyncio
import time
import traceback

from support.soak.report import Fault

# On a GPU, a kernel may be compiled when it is first needed.
STALL_SECONDS = {"cpu": 60, "cuda": 75}
OVERRUN = "the round was stopped for running past --seconds"
_SHOWN_LOG = 5000


async def watch(work, client, report, stall_seconds):
    """Run the coroutine `work`. If it cannot end, report why."""
    server, task = client.server, asyncio.ensure_future(work)
    while not task.done():
        await asyncio.wait([task], timeout=0.5)
        if (
            server.process.poll() is not None
            or time.monotonic() - client.last_reply > stall_seconds
        ):
            break
    if task.done() and not task.exception():
        return
    kind, cause = "the server hangs", f"No reply has ended for {stall_seconds} s."
    if task.done():
        kind, cause = "the traffic broke off", "".join(traceback.format_exception(task.exception()))
    log = server.log
    crash = log.find(" hit an exception")
    if crash >= 0 or server.process.poll() is not None:
        kind, cause = OVERRUN if crash < 0 and OVERRUN in log else "the server died", ""
    shown = log[max(crash - 1000, 0) :][:_SHOWN_LOG] if crash >= 0 else log[-_SHOWN_LOG:]
    waiting = sorted(client.in_flight, key=lambda exchange: exchange.sent)
    detail = f"{cause}\nThe server's log:\n{shown}\n{len(waiting)} in flight, the oldest first:"
    report.fault(Fault(kind, *waiting, detail=detail))
    server.stop()  # which also ends the calls that wait for it in threads
    task.cancel()
    await asyncio.wait([task])
