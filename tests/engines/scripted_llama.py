"""Plays llama-server, for faults. A model named `slow` never loads, and `corrupt` dies loading."""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REASON = "tensor data is not within the file bounds"
PROPS = {
    "default_generation_settings": {"n_ctx": 777},
    "total_slots": 2,
    "modalities": {"vision": True},
    "chat_template": "{{ loaded }}",
}


def install(folder):
    path = folder / "llama-server"
    path.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{__file__}" "$@"\n')
    path.chmod(0o755)
    return path


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.endswith("/die-slowly"):
            self.server.verify_request = lambda *_: False
            threading.Timer(0.3, os._exit, [1]).start()
        self.answer(PROPS, 503 if options["--alias"] == "slow" else 200)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        message = {"role": "assistant", "content": f"I am {options['--alias']}"}
        self.answer({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})

    def answer(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    if "--bad-flag" in sys.argv:
        sys.exit("error: invalid argument: --bad-flag")
    if "--version" in sys.argv:
        sys.exit()
    options = dict(zip(sys.argv, sys.argv[1:], strict=False))
    if options["--alias"] == "corrupt":
        sys.exit(f"0.00.045.735 E llama_model_load: {REASON}")
    ThreadingHTTPServer((options["--host"], int(options["--port"])), Handler).serve_forever()
