"""The table of every hook that a Hidden Decoding server puts on sglang, and its installation.

The functions that we need keep their names from release to release, while the lines around them
do not. `scale-seq rebase` imports the table without sglang, so its parts name our functions as
text, and import only each other and `rules`.
"""

from . import (
    caches,
    int4,
    lora,
    model,
    parsing,
    replicas,
    requests,
    scheduler,
    sessions,
    speculation,
    states,
    weights,
)

# A target's first row is its outermost hook.
HOOKS = (
    *model.HOOKS,
    *requests.HOOKS,
    *parsing.HOOKS,
    *scheduler.HOOKS,
    *weights.HOOKS,
    *sessions.HOOKS,
    *speculation.HOOKS,
    *states.HOOKS,
    *lora.HOOKS,
    *int4.HOOKS,
    *caches.HOOKS,
    *replicas.HOOKS,
)
