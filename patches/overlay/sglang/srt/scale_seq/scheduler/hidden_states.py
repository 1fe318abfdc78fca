"""`return_hidden_states`: the prompt's states as one list, and then one for each token fed back.

That is sglang's form. Here it also holds across chunks, reused prefixes and retractions.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sglang.srt.scale_seq.state import RequestState, state_of


def longest_reuse(proceed: Callable[[], int], request: Any) -> int:
    """A streaming session cannot compute its history again, so its turns get only their own."""
    lacks_states = request.return_hidden_states is True and not request.hidden_states
    keeps_history = request.session is not None and request.session.streaming
    return 0 if lacks_states and not keeps_history else proceed()


def keep_each_once(
    proceed: Callable[..., int],
    processor: Any,
    request: Any,
    output: Any,
    start: int,
    mode: Any,
    num_tokens: int,
    is_last_chunk: bool,
) -> int:
    """Returns where the next request's states start."""
    if request.return_hidden_states is not True or not mode.is_full():
        return proceed()
    states = output.hidden_states[start : start + num_tokens]
    if request.hidden_states:  # a decode step in a mixed chunk, or a prefill after a retraction
        if is_last_chunk:
            request.hidden_states.append(states[-1].tolist())
    elif not request.is_retracted:
        attempts = state_of(request, RequestState).prompt_states
        attempts.setdefault(request.retraction_count, []).extend(states.tolist())
        if is_last_chunk:
            request.hidden_states.append(attempts[request.retraction_count])
            attempts.clear()
    return start + num_tokens


def hold_until_the_end(outputs: Any) -> None:
    """Those of `"last"` are one vector, which each chunk still gets."""
    for index, states in enumerate(outputs.output_hidden_states or ()):
        if states and isinstance(states[0], list) and outputs.finished_reasons[index] is None:
            outputs.output_hidden_states[index] = None
