"""Holds an `sglang.Engine`, made from a server's flags, and answers with each call's seconds."""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any, ClassVar


class _Handler(BaseHTTPRequestHandler):
    engine: ClassVar[Any]

    def do_GET(self) -> None:
        self._answer({})

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/flush_cache":
            self._answer({}, 200 if self.engine.flush_cache().success else 400)
            return
        requests = json.loads(body)["requests"]
        prompts = [request.pop("text") for request in requests]
        arguments = requests[0] | {"prompt": prompts}
        if "lora_path" in arguments:
            arguments["lora_path"] = [request["lora_path"] for request in requests]
        began = time.perf_counter()
        getattr(self.engine, self.path.removeprefix("/engine/"))(**arguments)
        self._answer(time.perf_counter() - began)

    def _answer(self, value: object, status: int = 200) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


def main() -> None:
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.server_args import prepare_server_args

    arguments = prepare_server_args(sys.argv[1:])
    _Handler.engine = Engine(server_args=arguments)
    HTTPServer((arguments.host, arguments.port), _Handler).serve_forever()


if __name__ == "__main__":
    main()
