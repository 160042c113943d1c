"""Plays llama-server's router, for faults. A model named `slow` never loads, and `corrupt` dies loading.

Like the real one at its worst, it does not notice when a child dies, and never rereads its preset.
"""

import configparser
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REASON = "tensor data is not within the file bounds"


def install(folder):
    path = folder / "llama-server"
    path.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{__file__}" "$@"\n')
    path.chmod(0o755)
    return path


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.endswith("/die-slowly"):
            self.server.verify_request = lambda *_: False
            threading.Timer(0.3, os._exit, [1]).start()
        if self.path.startswith("/props"):
            return self.answer({"default_generation_settings": {"n_ctx": 777}})
        statuses = self.server.statuses.items()
        return self.answer({"data": [{"id": name, "status": status} for name, status in statuses]})

    def do_POST(self):
        name = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["model"]
        if self.headers["Authorization"] != f"Bearer {os.environ['LLAMA_API_KEY']}":
            return self.send_error(401)
        if self.path == "/models/load":
            self.load(name)
        elif self.path == "/models/unload":
            self.server.children[name].kill()
            self.server.statuses[name]["value"] = "unloaded"
        return self.answer({})

    def load(self, name):
        port = str(1000 + list(self.server.statuses).index(name))
        args = [sys.executable, "-c", "import signal; signal.pause()", "--alias", name, "--port", port]
        child = self.server.children[name] = subprocess.Popen(args)
        self.server.statuses[name] |= {
            "value": "loading" if name in ("slow", "corrupt") else "loaded",
            "args": args,
        }
        if name == "corrupt":
            print(f"[ {port}] 0.00.045.735 E llama_model_load: {REASON}", flush=True)
            child.kill()

    def answer(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    if "--bad-flag" in sys.argv:
        sys.exit("error: invalid argument: --bad-flag")
    options = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
    preset = configparser.ConfigParser()
    preset.read(options["--models-preset"])
    server = ThreadingHTTPServer((options["--host"], int(options["--port"])), Handler)
    server.statuses = {name: {"value": "unloaded", "preset": name} for name in preset.sections()}
    server.children = {}
    server.serve_forever()
