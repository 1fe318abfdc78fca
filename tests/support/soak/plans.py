"""Draws each round's server. Choices are dealt from decks, so that a few rounds see them all."""

import argparse
import math
import random
from dataclasses import dataclass, field

from scale_seq.models.rules import features
from support.scenarios import SMALL_POOL
from support.server import ADMIN
from support.soak.shelf import ROOM
from support.windows import window

_FEATURES = "--enable-return-hidden-states --enable-streaming-session"
# FlashInfer would compile its sampler in the middle of the traffic.
_GPU = (
    "--mem-fraction-static 0.95 --decode-log-interval 1000 --sampling-backend pytorch "
    "--cuda-graph-bs-decode 1 2 4 8 16 32 48"
)
# For tests, which soak one server.
FLAGS = {
    "cpu": f"{SMALL_POOL} 256 --page-size 8 --chunked-prefill-size 32 {_FEATURES}",
    "cuda": f"{SMALL_POOL} 1024 --page-size 16 --chunked-prefill-size 128 {_FEATURES} {_GPU} "
    "--max-running-requests 32 --cuda-graph-bs-prefill 4 8 16 32 64 128",
}
ENV = {
    "SGLANG_SCALE_SEQ_CASCADE": "on",
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "1",  # a lost slot stops the server
    **ADMIN,
}

# True and False stand for a flag without a value, given or not.
_COMMON = {
    "--enable-mixed-chunk": [True, False],
    "--disable-radix-cache": [True, False, False, False],
    "--disable-overlap-schedule": [True, False, False],
    "--schedule-policy": ["fcfs", "lpm", "random", "dfs-weight", "lof"],
    "--radix-eviction-policy": ["lru", "lfu", "slru"],
    "--schedule-conservativeness": [0.01],  # admits more than the pool can finish
    "--enable-return-hidden-states": [True, True, True, False],
    "--enable-streaming-session": [True, True, True, False],
    "--stream-interval": [1, 1, 3],
}
DECKS = {
    "cpu": {
        "streams": [1, 2, 3, 4],
        "--max-total-tokens": [256, 320, 384],
        "--page-size": [1, 1, 1, 4, 16],  # the allocator of pages is interpreted, and slow
        "--chunked-prefill-size": [32, 32, 64, 128],
        "--max-running-requests": [8, 16, 32],
        **_COMMON,
    },
    "cuda": {
        "streams": [2, 3, 4, 8],
        "--attention-backend": ["fa3", "triton", "flashinfer"],
        "--max-total-tokens": [768, 1024],
        "--page-size": [1, 16, 16, 32],
        "--chunked-prefill-size": [32, 64, 128],
        "--max-running-requests": [16, 32, 48],
        "--cuda-graph-backend-decode": [False, False, False, "disabled"],
        "--cuda-graph-backend-prefill": [False, False, "disabled"],
        "--enable-hierarchical-cache": [True, False, False, False],
        "SGLANG_SCALE_SEQ_CASCADE": ["on", "on", "off", "auto"],
        "SGLANG_SCALE_SEQ_TABLES": ["host", "host", "device"],
        **_COMMON,
    },
}
_HAS_FILES = [True, True, False]  # of the rounds with the hierarchical cache
FILES = {
    "--hicache-storage-backend": ["file"],
    "--hicache-storage-prefetch-policy": ["wait_complete", "timeout"],
    "--hicache-storage-backend-extra-config": ['{"prefetch_threshold":1}'],
    "--hicache-ratio": [1.2, 2],
}
SPECULATION = {
    "--speculative-algorithm": ["NGRAM", "STANDALONE", "EAGLE3"],
    "--speculative-num-draft-tokens": [2, 4, 4, 6],
    "SGLANG_SCALE_SEQ_SPECULATE": ["always", "auto"],
}
WINDOWS = {
    "window rows": [3, 23, 61, 64, 150],
    "first layer with the window": [0, 1],
    "--swa-full-tokens-ratio": [0.01, 0.01, 0.5, False],  # the first gives the smallest pool
    "--disable-hybrid-swa-memory": [False, False, False, False, True],
    "SGLANG_SWA_EVICTION_INTERVAL": ["1", "8", "8", "32"],
}
_HAS_WINDOW = [True, False, False]
LORA = {ROOM: [True], "--max-loras-per-batch": [2, 3, 3], "--max-loaded-loras": [False, 3]}
LARGE_PASS_ROWS = 256
# Sharp attention amplifies FP8's rounding. Among a soak's many values, the reference itself would
# then exceed the tolerance if it only computed in bfloat16.
SOFTER = {"qk_norm_gain": 0.7}
_ROUNDING = {features.FP8_WEIGHTS, features.FP8_KV, features.INT4_KV}


@dataclass
class Plan:
    number: int
    seed: str
    device: str
    streams: int
    flags: str
    env: dict
    config: dict = field(default_factory=dict)  # what differs in the checkpoint
    features: tuple = ()  # their titles, where the round is there for these
    num_requests: int = 0
    command: str = ""  # that repeats it
    deadline: float = math.inf  # by `time.time`

    @property
    def draft(self):
        """The algorithm of speculation, if any."""
        return _read(self.flags.split()).speculative_algorithm

    def __str__(self):
        ours = ("SGLANG_SCALE_SEQ", "SGLANG_SWA")
        switches = [f"{k}={v}" for k, v in self.config.items()]
        switches += [f"{k}={v}" for k, v in self.env.items() if k.startswith(ours)]
        switches += ["quantised"] * (features.QUANTISED.title in self.features)
        return f"Round {self.number}: n={self.streams} {' '.join([*switches, self.flags])}"


def plan_for(chosen, seed, number, device, streams=None, fixed_flags=()):
    """A round with just these of the table's features. All else is drawn."""
    examples = {each: each.example.split() for each in features.FEATURES if each.example}
    absent = [words for each, words in examples.items() if each not in chosen]
    decks = {words[0]: [False] for words in absent if words[0] != "--attention-backend"}
    if device == "cuda":
        decks["--attention-backend"] = ["fa3", "triton"]
    if features.HOST_CACHE in chosen:
        decks["--enable-hierarchical-cache"] = [True]
    if features.STORED_PAGES in chosen:
        decks |= FILES
    if features.MIXED_CHUNKS in chosen:
        decks["--chunked-prefill-size"] = [32]
    if _ROUNDING & set(chosen):  # errors grow with EAGLE3's 8 layers
        decks["--speculative-algorithm"] = ["NGRAM", "STANDALONE"]
    if features.QUANTISED in chosen:
        decks["--speculative-algorithm"] = ["NGRAM"]
    drawn = (features.SPECULATION, features.LORA)
    if features.SPECULATION not in chosen:
        decks["--speculative-algorithm"] = [False]
    flags = [each.example for each in chosen if each not in drawn] + list(fixed_flags)
    options = [each in chosen for each in (*drawn, features.WINDOW)]
    plan = draw_plan(seed, number, device, streams, flags, *options, overrides=decks)
    plan.features = tuple(each.title for each in chosen)
    if features.FP8_WEIGHTS in chosen:
        plan.config |= SOFTER
    return plan


def draw_plan(
    seed,
    number,
    device,
    streams=None,
    fixed_flags=(),
    speculation=False,
    lora=False,
    windows=False,
    overrides=None,
):
    """The server of the round `number`, from 1. What is drawn gives way to what is fixed."""
    fixed_flags = " ".join(fixed_flags).split()
    fixed = _read(fixed_flags)
    decks = DECKS[device] | (LORA if lora else {})
    if speculation := speculation or fixed.speculative_algorithm:
        decks |= SPECULATION | {"--enable-return-hidden-states": [False]}
    if device == "cuda" and (
        speculation or windows or fixed.kv_cache_dtype or fixed.enable_deterministic_inference
    ):
        decks["--attention-backend"] = ["fa3", "triton"]
    decks |= overrides or {}
    drawn = {name: _deal(deck, f"{seed} {name}", number - 1) for name, deck in decks.items()}
    config, backend = {}, fixed.attention_backend or drawn.get("--attention-backend")
    may_add = overrides is None
    if windows or (
        may_add and _deal(_HAS_WINDOW, f"{seed} window", number - 1) and backend != "flashinfer"
    ):
        drawn |= {name: _deal(deck, f"{seed} {name}", number - 1) for name, deck in WINDOWS.items()}
        first_layer = drawn.pop("first layer with the window")
        config = window(drawn.pop("window rows"), max_window_layers=first_layer)
    if fixed.kv_cache_dtype == "int4":
        config |= SOFTER
    drawn_streams = drawn.pop("streams")
    streams = streams or drawn_streams
    if device == "cuda" and number % 2:
        drawn["--chunked-prefill-size"] = 32 * (LARGE_PASS_ROWS // streams // 32 + 2)
    if fixed.chunked_prefill_size:
        drawn["--page-size"] = math.gcd(drawn["--page-size"], fixed.chunked_prefill_size)
    page = fixed.page_size or drawn["--page-size"]
    # Decoding requests take their tokens from a mixed chunk, and a prompt needs a whole page.
    is_mixed = drawn.get("--enable-mixed-chunk") or "--enable-mixed-chunk" in fixed_flags
    pages = max(math.ceil(drawn["--chunked-prefill-size"] / page), 2 if is_mixed else 1)
    chunk = drawn["--chunked-prefill-size"] = pages * page
    drawn["--max-total-tokens"] = max(drawn["--max-total-tokens"], 16 * page)
    if fixed.disable_radix_cache:
        drawn["--enable-hierarchical-cache"] = False
    if fixed.enable_hierarchical_cache or drawn.get("--enable-hierarchical-cache"):
        drawn["--disable-radix-cache"] = False
        if may_add and _deal(_HAS_FILES, f"{seed} files", number - 1):
            drawn |= {
                name: _deal(deck, f"{seed} {name}", number - 1) for name, deck in FILES.items()
            }
    env = ENV | {name: drawn.pop(name) for name in list(drawn) if name.startswith("SGLANG_")}
    words = [
        name if value is True else f"{name} {value}"
        for name, value in drawn.items()
        if value and name not in fixed_flags
    ]
    if device == "cuda":
        chunk = fixed.chunked_prefill_size or chunk
        sizes = [str(size) for size in (4, 8, 16, 32, 64, 128) if size <= max(chunk, 4)]
        words += [_GPU, "--cuda-graph-bs-prefill", *sizes]
    flags = " ".join(words + fixed_flags)
    return Plan(number, f"{seed} {number}", device, streams, flags, env, config)


def _deal(deck, seed, index):
    lap, place = divmod(index, len(deck))
    return random.Random(f"{seed} {lap}").sample(deck, len(deck))[place]


def _read(flags):
    """The fixed flags that rule out some choices."""
    parser = argparse.ArgumentParser(prog="make soak", add_help=False, allow_abbrev=False)
    for name in ("--page-size", "--chunked-prefill-size"):
        parser.add_argument(name, type=lambda text: max(int(text), 0))
    for name in ("disable-radix-cache", "enable-hierarchical-cache"):
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("--enable-deterministic-inference", action="store_true")
    parser.add_argument("--kv-cache-dtype")
    parser.add_argument("--attention-backend")
    parser.add_argument("--speculative-algorithm", type=str.upper)
    return parser.parse_known_args(flags)[0]
