"""Stock sglang, derived from the patched one that is importable, and a fair way to compare them."""

import importlib.util
import os
import random
import re
from pathlib import Path

from scale_seq.git import blob_id
from scale_seq.stack.series import Stack
from support.checkpoints import SHAPE, make_tensors, write_files
from support.parity import random_prompt
from support.server import Server, generate_body

CPU_IMPORTS = ["cpu-imports", "cpu-linear-imports", "cpu-draft-imports"]
FREE_BYTES = 2**29
# Servers that share a machine would each find other free memory, and size their pools by it.
SITECUSTOMIZE = f"""
import importlib.util, os, sys, psutil, torch
print("sglang is", importlib.util.find_spec("sglang").origin, file=sys.stderr)
device_memory, host_memory = torch.cuda.mem_get_info, psutil.virtual_memory
if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
    psutil.virtual_memory = lambda: host_memory()._replace(available={FREE_BYTES})
else:
    torch.cuda.mem_get_info = lambda *a, **k: ({FREE_BYTES}, device_memory(*a, **k)[1])
"""
UNCAPPED_TOKENS = 10**8  # so that memory sizes the pool
PLAIN_MODELS = {
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"},
    "llama": {"architectures": ["LlamaForCausalLM"], "model_type": "llama"},
}
# What two starts of the same server do not share.
VARYING = re.compile(r"(^|_)port$|^(launch_command|startup_time|internal_states|version)$")


def patched_package():
    return Path(importlib.util.find_spec("sglang").origin).parent


def applied_series():
    from sglang.srt.scale_seq.compat.release import RELEASE

    return Stack().series(RELEASE)


def _unapply(section, content):
    """Undo one file's hunks, on a host that may have neither git nor patch."""
    lines = content.splitlines(keepends=True)
    _, *parts = re.split(rb"^@@ -\S+ \+(\d+).*\n", section, flags=re.MULTILINE)
    for stated, hunk in reversed(list(zip(map(int, parts[::2]), parts[1::2], strict=True))):
        marked = hunk.splitlines(keepends=True)
        old, new = ([x[1:] for x in marked if x[:1] in signs] for signs in (b" -", b" +"))
        places = [at for at in range(len(lines)) if lines[at : at + len(new)] == new]
        first = min(places, key=lambda at: abs(at - stated))  # one patch serves several releases
        lines[first : first + len(new)] = old
    return b"".join(lines)


def stock_files(keep=()):
    """Each file that the series touches, as the release has it. None where the series adds it."""
    package, series, files = patched_package(), applied_series(), {}
    kept = [patch for patch in series.patches if Path(patch.name).name.startswith(tuple(keep))]
    for patch in reversed([patch for patch in series.patches if patch not in kept]):
        sections = re.split(rb"^diff --git ", patch.diff, flags=re.MULTILINE)[1:]
        for change, section in zip(patch.changes, sections, strict=True):
            if change.blob_before is None:
                files[change.path] = None
            else:
                content = files.get(change.path) or (package / change.path).read_bytes()
                files[change.path] = _unapply(section, content)
    for path in files.keys() - {change.path for patch in kept for change in patch.changes}:
        assert blob_id(files[path]) == series.stock_blobs[path], (
            f"{package / path} is not as this stack leaves it; apply this stack"
        )
    return files


def write_tree(folder, files):
    """Make `folder`/sglang the importable package with `files` replaced. The rest is linked."""
    package, copy = patched_package(), Path(folder) / "sglang"
    for parent in sorted({parent for path in files for parent in Path(path).parents}):
        (copy / parent).mkdir(parents=True, exist_ok=True)
    for parent in [path for path in (copy, *copy.rglob("*")) if path.is_dir()]:
        for source in (package / parent.relative_to(copy)).iterdir():
            path = source.relative_to(package)
            if str(path) in files or source.name == "__pycache__" or (copy / path).exists():
                continue
            (copy / path).symlink_to(source)
    for path, content in files.items():
        if content is not None:
            (copy / path).write_bytes(content)
    return Path(folder)


def python_path(*folders):
    return os.pathsep.join(map(str, filter(None, [*folders, os.environ.get("PYTHONPATH")])))


def write_plain_model(folder, kind):
    config = {**SHAPE, "num_attention_heads": 16, "num_key_value_heads": 8, "dtype": "bfloat16"}
    tensors = make_tensors(config)
    if kind == "llama":
        tensors = {k: v for k, v in tensors.items() if not re.search(r"\.[qk]_norm\.", k)}
    return write_files(folder, config | PLAIN_MODELS[kind], tensors)


class Pair:
    """One plain model on the patched sglang and on the stock one, started side by side."""

    def __init__(self, kind, folder, flags, device):
        model = write_plain_model(folder / "model", kind)
        self.tree = write_tree(folder / "stock", stock_files(CPU_IMPORTS * (device == "cpu")))
        site = folder / "site"
        site.mkdir()
        (site / "sitecustomize.py").write_text(SITECUSTOMIZE)
        flags += f" --random-seed 1 --max-total-tokens {UNCAPPED_TOKENS}"
        self.model, self.servers = model, []
        for path in (python_path(site), python_path(site, self.tree)):
            env = {"PYTHONPATH": path}
            self.servers.append(Server(model, folder, flags, device=device, env=env))

    def wait(self):
        ours, stock = (server.wait() for server in self.servers)
        assert f"sglang is {self.tree}" in stock.log and f"sglang is {self.tree}" not in ours.log
        return self

    def stop(self):
        for server in self.servers:
            server.stop()

    def assert_same_settings(self):
        ours, stock = (
            {name: value for name, value in server.info.items() if not VARYING.search(name)}
            for server in self.servers
        )
        assert len(stock) > 100 and ours == stock

    def assert_same_pool(self):
        ours, stock = (
            (server.pool_tokens, server.metric("kv_cache_memory_usage_gb"))
            for server in self.servers
        )
        print(f"pool tokens and GiB: {ours}, stock {stock}")
        assert ours == stock
        assert 0 < stock[0] < UNCAPPED_TOKENS and 0 < stock[1] * 2**30 <= FREE_BYTES

    def assert_same_bits(self):
        ours, stock = map(_answers, self.servers)
        assert ours == stock
        assert stock[-1]["cached_tokens"] > 0


def _answers(server):
    """One request at a time: the batch that a request falls into would change its last bits."""
    rng = random.Random(0)
    prompts = [random_prompt(rng, length) for length in (1, 17, 128, 300)]
    answers = []
    server.flush()
    for prompt, score_from in [*((p, 0) for p in prompts), (prompts[-1][:200] + prompts[1], 200)]:
        server.assert_idle()
        response = server.post(
            "/generate", generate_body(prompt, 24, score_from, top_logprobs_num=5)
        )
        assert response.ok, response.text
        meta = response.json()["meta_info"]
        assert len(meta["output_top_logprobs"]) == 24
        answers.append({k: v for k, v in meta.items() if k.endswith(("_logprobs", "_tokens"))})
    return answers
