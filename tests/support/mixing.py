"""Mixed chunks, in which decode steps ride along with a prefill.

sglang mixes only requests that ask for no log-probabilities. So their outputs must be the
reference's likeliest tokens, and a later request is scored on top of the KV that they left.
"""

import random

from support.parity import assert_matches, random_prompt, regret
from support.server import Completion


def check_unscored(server, reference, tolerance, prompts, new_tokens):
    """Send the prompts together. Returns how many passes did nothing but decode."""
    server.flush()
    before = server.metric("cuda_graph_passes_total", "decode_")
    sampling = [{"max_new_tokens": count, "temperature": 0} for count in new_tokens]
    response = server.post("/generate", {"input_ids": prompts, "sampling_params": sampling})
    assert response.ok, response.text
    completions = [Completion.parse(*pair) for pair in zip(prompts, response.json(), strict=True)]
    decode_passes = server.metric("cuda_graph_passes_total", "decode_") - before
    for completion in completions:
        rows = reference.distributions(completion.ids[:-1])
        assert regret(rows, completion.output) <= 2 * tolerance.largest
    sequels = [server.generate([*c.ids, 1], 2, score_from=len(c.ids) - 1) for c in completions]
    assert_matches(reference, sequels, tolerance)
    server.assert_idle()
    return decode_passes


def check_decoding_beside_a_long_prompt(server, reference, tolerance):
    """The short requests decode across a page's edge, and end before the long prompt does."""
    rng = random.Random("mixed")
    page, chunk = server.info["page_size"], server.info["chunked_prefill_size"]
    lengths = (page - 1 or 1, page + 2, 2 * page - 2 or 3, 4 * chunk)
    prompts = [random_prompt(rng, length) for length in lengths]
    decode_passes = check_unscored(server, reference, tolerance, prompts, [5, 5, 5, 1])
    assert decode_passes <= 1  # the overlap scheduler may run one step past the end
