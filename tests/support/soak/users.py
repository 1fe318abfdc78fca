"""Plays conversations, with and without sessions, and counts what happened to their turns."""

import asyncio
import traceback
import uuid

from support.soak import refusals
from support.soak.answers import read_echo, read_generated
from support.soak.report import Fault
from support.soak.turns import batch_body

# Each holds its slots between turns, and two of them leave room for any other but the longest.
_STREAMING_SESSIONS = 2
DRAFTED, WHOLE_CHAINS = "accepted drafted tokens", "chains accepted whole"
DRAFTED_STREAMS = "streams with several tokens in a step"
FROM_FILES, FROM_HOST = "tokens read from files", "tokens loaded from host memory"
SECOND_REPLICA = "answers of the second replica"


class Users:
    def __init__(self, client, controls, report):
        self.client, self.controls, self.report = client, controls, report
        self.events, self.info = report.events, client.server.info
        self.answers = []  # not yet judged
        self.streaming_places = asyncio.Semaphore(_STREAMING_SESSIONS)

    async def play(self, conversation):
        if conversation.session == "streaming":
            async with self.streaming_places:
                await self._in_a_session(conversation, self._streaming_step)
        elif conversation.session:
            await self._in_a_session(conversation, self._plain_step)
        else:
            history = []
            for turn in conversation.turns:
                prompt = history + turn.text
                answer = self._read(turn, await self._send(turn, prompt), prompt)
                history = answer.ids if answer else prompt

    async def play_batch(self, turns):
        """In one request, so that they reach the scheduler together."""
        self.events["requests"] += len(turns)
        exchange = await self.client.post("/generate", batch_body(turns))
        return [self._read(turn, exchange, turn.text, place) for place, turn in enumerate(turns)]

    async def _in_a_session(self, conversation, take_step):
        session = uuid.uuid4().hex
        options = {"capacity_of_str_len": 10**5, "streaming": conversation.session == "streaming"}
        await self.client.order("/open_session", {"session_id": session, **options})
        steps, last = [], None
        for turn in conversation.turns:
            steps += [] if turn.overlaps else [[]]
            steps[-1].append(turn)
        try:
            for turns in steps:
                last = await take_step(session, turns, last)
                self.events["overlapping turns"] += len(turns) - 1
        finally:  # after a hang-up, its last turn may still be running
            await self.client.order("/close_session", {"session_id": session})

    async def _plain_step(self, session, turns, last):
        """Each turn branches from the answer `last`. Returns the answer to go on from."""

        async def branch(turn):
            history, parameters = [], {"id": session}
            if last:
                history = last.prompt if turn.drops_output else last.ids
                parameters |= {"rid": last.meta["id"], "drop_previous_output": turn.drops_output}
            if last and turn.kept_share < 1:
                parameters["offset"] = max(1, int(turn.kept_share * len(history)))
                history = history[: parameters["offset"]]
            prompt = history + turn.text
            answer = self._read(turn, await self._send(turn, prompt, parameters), prompt)
            self.events["turns of plain sessions"] += answer is not None
            return answer

        return next(filter(None, await asyncio.gather(*map(branch, turns))), last)

    async def _streaming_step(self, session, turns, last):
        """A turn joins the history if it finishes. Of several at once, one at least is served."""
        history = last.ids if last else []
        for turn in turns if len(turns) > 1 else ():  # their positions depend on their order
            turn.scored_share = 0
        sending = [self._send(turn, history + turn.text, {"id": session}) for turn in turns]
        pairs = list(zip(turns, await asyncio.gather(*sending), strict=True))
        taken = [pair for pair in pairs if not _is_refused(pair[1])]
        if len(pairs) > 1 and taken:
            pairs = sorted(taken, key=lambda pair: _history_tokens(*pair))
        for turn, exchange in pairs:
            answer = self._read(turn, exchange, (last.ids if last else []) + turn.text)
            self.events["turns of streaming sessions"] += answer is not None
            last = answer or last
        return last

    async def _send(self, turn, prompt, session=None):
        """The exchange, or None if nothing is left to check."""
        if turn.flushes:
            flush = await self.client.post("/flush_cache", {})
            if flush.status not in (200, 400):
                raise Fault("a flush was neither done nor refused", flush)
            self.events["flushes asked for under load"] += 1
        self.events["requests"] += 1
        route, body = "/generate", turn.generate_body(prompt, session)
        if turn.echo:
            route, body = "/v1/completions", turn.echo_body()
        if turn.mistake:
            return await self._send_mistake(turn, body, len(prompt) - len(turn.text))
        exchange = await self.client.request(route, body, turn.manner, turn.patience)
        self.events["hang-ups"] += exchange is None
        return exchange

    async def _send_mistake(self, turn, body, num_history):
        if turn.mistake == refusals.TOO_LONG and self.info["allow_auto_truncate"]:
            turn.mistake = "a negative length"
        room = self.info["max_req_input_len"] - 1 - num_history
        body, word = refusals.spoil(body, turn.mistake, room)
        exchange = await self.client.post("/generate", body)
        if _is_refused(exchange, word):
            self.events["refusals"] += 1
        elif _is_aborted(exchange):
            self._count_abort(turn, exchange)
        else:
            raise Fault(f"no clear refusal of {turn.mistake}", exchange)

    def _read(self, turn, exchange, prompt, place=None):
        """Keep all answers for the judge. Returns the first if it finished."""
        if exchange is None:
            return None
        if exchange.is_withdrawn:
            return self._count_abort(turn, exchange)
        if exchange.error:
            raise Fault(f"HTTP {exchange.error[0]} for a good request", exchange)
        try:
            if turn.echo:
                answers = [read_echo(turn, exchange)]
            else:
                own = exchange.reply if place is None else exchange.reply[place]
                replies = own if turn.num_samples > 1 else [own]
                answers = [read_generated(turn, exchange, prompt, reply) for reply in replies]
        except (LookupError, TypeError, AttributeError):
            raise Fault("a malformed reply", exchange, detail=traceback.format_exc()) from None
        answers[0].expect("number of samples", len(answers), turn.num_samples)
        for answer in answers:
            self._count(answer)
        self.answers += [answer for answer in answers if answer.finish != "abort" or answer.output]
        return answers[0] if answers[0].finish != "abort" else None

    def _count_abort(self, turn, exchange):
        if not (turn.manner.startswith("abort") or self.controls.may_abort(exchange)):
            raise Fault("aborted unasked", exchange)
        self.events["aborts"] += 1
        self.events["aborted turns of sessions"] += "session_params" in exchange.body

    def _count(self, answer):
        turn, meta = answer.turn, answer.meta
        if answer.finish == "abort":
            return self._count_abort(turn, answer.exchange)
        num_cached = meta.get("cached_tokens", 0)
        accepted = meta.get("spec_correct_drafts_histogram") or []
        happened = {
            "finished": True,
            "streamed": turn.streams,
            "ended by a stop token": answer.finish == "stop" and not turn.grammar,
            "prefix hits": num_cached > 0,
            "fresh prompts": num_cached == 0,
            "chunked prompts": len(answer.prompt) - num_cached > self.info["chunked_prefill_size"],
            "retractions": meta.get("num_retractions", 0),
            "hidden states": bool(turn.states),
            "echoes": turn.echo,
            "prompts as embeddings": bool(turn.soft_streams),
            FROM_FILES: (meta.get("cached_tokens_details") or {}).get("storage") or 0,
            FROM_HOST: (meta.get("cached_tokens_details") or {}).get("host") or 0,
            SECOND_REPLICA: meta.get("dp_rank") == 1,
            "zero-token requests": not turn.new_tokens,
            "grammars": bool(turn.grammar and answer.output),
            "sampled": turn.sampled,
            "penalties": bool(turn.penalties) and len(answer.output) > 1,
            DRAFTED_STREAMS: turn.streams and any(accepted[1:]),
            "top log-probabilities": bool(answer.ranks),
            DRAFTED: sum(length * count for length, count in enumerate(accepted)),
            WHOLE_CHAINS: sum(accepted[self.info["speculative_num_steps"] :]),
        }
        self.events.update({name: int(count) for name, count in happened.items()})


def _is_refused(exchange, word=""):
    status, message = (exchange and exchange.error) or (200, "")
    return status == 400 and word in message.lower()


def _is_aborted(exchange):
    if exchange.error:
        return exchange.is_withdrawn
    replies = exchange.reply if isinstance(exchange.reply, list) else [exchange.reply]
    return all(reply["meta_info"]["finish_reason"]["type"] == "abort" for reply in replies)


def _history_tokens(turn, exchange):
    meta = exchange.reply.get("meta_info", {}) if exchange and not exchange.error else {}
    return meta.get("prompt_tokens", 0) - len(turn.text)
