"""Mistakes for which a request must get HTTP 400, and leave no trace."""

from support.checkpoints import VOCAB_SIZE

# A word that the refusal must have, and the fields that are changed.
MISTAKES = {
    "no prompt": ("empty", {"input_ids": []}),
    "an id past the vocabulary": ("input_ids", {"input_ids": [1, VOCAB_SIZE]}),
    "a negative id": ("input_ids", {"input_ids": [-1, 1]}),
    "an adapter": ("lora", {"lora_path": "adapter"}),
    "too many alternatives": ("top_logprobs_num", {"top_logprobs_num": VOCAB_SIZE + 1}),
    "scores past the prompt": ("logprob_start_len", {"logprob_start_len": 10**6}),
    "a closed session": ("session", {"session_params": {"id": "closed"}}),
    "narrow embeddings": ("input_embeds", {"input_ids": None, "input_embeds": [[0.5]]}),
    "a negative length": ("max_new_tokens", {"sampling_params": {"max_new_tokens": -1}}),
    "a misspelt parameter": ("temprature", {"sampling_params": {"temprature": 1}}),
    "a negative temperature": ("temperature", {"sampling_params": {"temperature": -1}}),
    "a broken stop pattern": ("stop_regex", {"sampling_params": {"stop_regex": "("}}),
    "a broken grammar": ("regex", {"sampling_params": {"regex": "[a-"}}),
}
TOO_LONG = "a prompt too long"
SAMPLES_OF_A_TURN = "several samples of a streaming turn"
OUTSIDE_SESSIONS = [*MISTAKES, TOO_LONG]
# An empty turn continues the history.
IN_SESSIONS = {
    "plain": OUTSIDE_SESSIONS[1:],
    "streaming": [*OUTSIDE_SESSIONS[1:], SAMPLES_OF_A_TURN, SAMPLES_OF_A_TURN],
}


def spoil(body, mistake, room_tokens):
    """The body with the mistake in it, and a word that its refusal must have."""
    if mistake == TOO_LONG:
        return body | {"input_ids": [1] * (room_tokens + 1)}, "length"
    if mistake == SAMPLES_OF_A_TURN:
        return body | {"sampling_params": {"n": 2, "max_new_tokens": 2}}, "session"
    word, fields = MISTAKES[mistake]
    return body | {"return_logprob": True} | fields, word
