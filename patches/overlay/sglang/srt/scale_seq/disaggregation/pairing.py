"""Which prefill and decode servers may exchange KV.

A transfer copies whole slots, so it is right whenever both sides lay a slot out alike. Between
unequal TP sizes sglang would cut a slot by heads, not knowing that it holds n rows of them.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

import requests
from aiohttp import web

from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.runtime_context import get_server_args
from sglang.srt.scale_seq.compat import args as compat_args
from sglang.srt.scale_seq.state import state_of

if TYPE_CHECKING:
    from aiohttp.typedefs import Handler

    from sglang.srt.disaggregation.common.conn import (
        CommonKVBootstrapServer,
        CommonKVManager,
        CommonKVReceiver,
    )
    from sglang.srt.server_args import ServerArgs

logger = logging.getLogger(__name__)

_ROUTE = "/scale_seq_layout"


class _Peer:
    mismatch: str | None = None


def layout(server_args: ServerArgs) -> str | None:
    """A server's slots, in words. None for any other model."""
    config = compat_args.model_config(server_args)
    if not config.is_scale_seq:
        return None
    return (
        f"TP={server_args.tp_size}, n={config.rows_per_token} and {config.num_hidden_layers} "
        f"layers of {config.get_total_num_kv_heads()}x{config.head_dim} {config.dtype} KV"
    )


def publish_layout(bootstrap: CommonKVBootstrapServer) -> None:
    """A decode server for another model compares nothing, so it gets no answer to its greeting."""
    if not (ours := layout(get_server_args())):
        return

    async def answer(_: web.Request) -> web.Response:
        return web.Response(text=ours)

    async def decline_greeting(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path == "/route" and request.query.get("target_tp_rank") == "-1":
            reason = (
                f"Hidden Decoding: the prefill server has {ours}, but the decode server has "
                "another model or an older stack; give both the same checkpoint and stack."
            )
            logger.error(reason)
            return web.Response(text=reason, status=409)
        return await handler(request)

    bootstrap.app.router.add_get(_ROUTE, answer)
    bootstrap.app.router.add_get(f"{_ROUTE}/route", bootstrap._handle_route)
    bootstrap.app.middlewares.append(web.middleware(decline_greeting))


def compare_layouts(proceed: Callable[..., bool], manager: CommonKVManager, address: str) -> bool:
    """Note any mismatch on what the decode server keeps of its peer. False means: try again."""
    peers = manager.prefill_info_table
    if address in peers or not (ours := layout(manager.server_args)):
        return proceed()
    try:
        response = requests.get(f"http://{address}{_ROUTE}", timeout=5)
        greeted = address + _ROUTE if response.ok else address
        if not proceed(bootstrap_addr=greeted):
            return False
    except (requests.RequestException, RuntimeError) as error:  # the latter: another page size
        logger.error("Hidden Decoding: cannot pair with the prefill server %s: %s", address, error)
        return False
    peer = peers.pop(greeted)
    theirs = response.text if response.ok else "another model or an older stack"
    if theirs != ours:
        state_of(peer, _Peer).mismatch = (
            f"Hidden Decoding: the prefill server has {theirs}, but this decode server has "
            f"{ours}; give both the same checkpoint and --tp-size."
        )
    peers[address] = peer
    return True


def refuse_mismatch(proceed: Callable[[], None], receiver: CommonKVReceiver) -> None:
    """Fail the request, before any KV is sent, if its prefill server's slots are not like ours."""
    manager = receiver.kv_mgr
    peer = manager.prefill_info_table.get(receiver.bootstrap_addr)
    if not (mismatch := peer and state_of(peer, _Peer).mismatch):
        return proceed()
    receiver.prefill_info = peer
    manager.record_failure(receiver.bootstrap_room, mismatch)
    manager.update_status(receiver.bootstrap_room, KVPoll.Failed)
    receiver.conclude_state = KVPoll.Failed
