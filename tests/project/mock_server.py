"""A stand-in for sglang's HTTP routes, started as the benchmark starts a server."""

import argparse
import asyncio
import gzip
import json
import os
import sys
import time
from pathlib import Path

from aiohttp import web

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--host")
parser.add_argument("--port", type=int)
parser.add_argument("--model-path", type=Path)
parser.add_argument("--quantization")
parser.add_argument("--journal", type=Path, help="gets a JSON line for the start and each request")
parser.add_argument("--fault", choices=["exit", "log-and-hang", "hang", "refuse", "cut", "start"])
parser.add_argument("--fault-at", type=int, help="the prompt length that sets the fault off")
parser.add_argument("--freeze-at", type=int, help="the prompt length that stops all for a second")
parser.add_argument("--incremental", action="store_true")
args, other_flags = parser.parse_known_args()

running = 0
has_generated = asyncio.Event()
batch_is_full = asyncio.Event()
trace_folder = None
adapters = []


def note(**entry):
    if args.journal:
        with args.journal.open("a") as journal:
            print(json.dumps(entry), file=journal)


async def generate(request):
    global running
    has_generated.set()
    body = await request.json()
    prompt, new_tokens = body["input_ids"], body["sampling_params"]["max_new_tokens"]
    fault = args.fault if len(prompt) == args.fault_at else None
    if len(prompt) == args.freeze_at:
        time.sleep(1)
    if fault == "refuse":
        return web.Response(status=400, text="prompt too long")
    if fault in ("exit", "log-and-hang"):
        print("Scheduler hit an exception: Traceback\nRuntimeError: out of rows", flush=True)
    if fault == "exit":
        os._exit(1)
    if fault in ("hang", "log-and-hang"):
        await asyncio.Event().wait()

    if "lora_path" in body:
        note(adapter=adapters.index(body["lora_path"]), length=len(prompt))
    running += 1
    if len(prompt) == 512 and running == 32:
        batch_is_full.set()
    output = [(prompt[-1] + i) % 1000 for i in range(new_tokens // 2 if fault else new_tokens)]
    note(prompt=prompt, output=output, running=running, sampling=body["sampling_params"])
    response = web.StreamResponse()
    await response.prepare(request)
    for count in range(1, len(output) + 1):
        await asyncio.sleep(0.002)
        ids = output[count - 1 if args.incremental else 0 : count]
        chunk = {"output_ids": ids, "meta_info": {"completion_tokens": count}}
        await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
        if len(prompt) == 512 and running > 1:  # so that decode-32 overlaps on a busy machine too
            await batch_is_full.wait()
    running -= 1
    await response.write(b"data: [DONE]\n\n")
    return response


async def model_info(request):
    return web.json_response({})


async def server_info(request):
    await has_generated.wait()  # as in sglang 0.5.2
    info = {"version": "mock", "max_total_num_tokens": 8000, "quantization": args.quantization}
    return web.json_response(info)


async def models(request):
    return web.json_response({"data": [{"id": name} for name in adapters]})


async def load_lora_adapter_from_tensors(request):
    adapters.append((await request.json())["lora_name"])
    note(loaded=len(adapters))
    return web.Response()


async def flush_cache(request):
    return web.Response(status=400 if running else 200)


def write_trace():
    events = [{"cat": "kernel", "name": "gemm", "ts": 100 * i, "dur": 90} for i in range(60)]
    trace = json.dumps({"traceEvents": events}).encode()
    (trace_folder / "1-TP-0.trace.json.gz").write_bytes(gzip.compress(trace))


async def start_profile(request):
    global trace_folder
    body = await request.json()
    trace_folder = Path(body["output_dir"])
    if "num_steps" in body:
        write_trace()
    return web.Response()


async def stop_profile(request):
    write_trace()
    return web.Response()


if args.fault == "start":
    sys.exit("ValueError: no such backend")
config = json.loads((args.model_path / "config.json").read_text())
note(pid=os.getpid(), flags=other_flags, config=config, marker=os.environ.get("MARKER"))
app = web.Application(client_max_size=2**23)
app.router.add_get("/v1/models", models)
app.router.add_get("/get_model_info", model_info)
app.router.add_get("/get_server_info", server_info)
for handler in (generate, flush_cache, start_profile, stop_profile, load_lora_adapter_from_tensors):
    app.router.add_post(f"/{handler.__name__}", handler)
web.run_app(app, host=args.host, port=args.port, print=None)
