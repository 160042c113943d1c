"""Plays Hugging Face for HF_ENDPOINT: lists of files, redirects to their contents, and ranges of those."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        # For each repo, its files' contents by their names.
        self.repos = {}
        # The name and first byte of each download.
        self.downloads = []
        # A file's download stands still at this byte, until the hub closes.
        self.stalls = {}
        # Their files are listed for anyone, and sent only with a token.
        self.gated = set()
        self.claimed_size, self.is_damaging = None, False
        self.closed = threading.Event()
        self.env = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HUB_OFFLINE": "0"}
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def commit_of(self, repo):
        return hashlib.sha1(b"".join(self.repos[repo].values())).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        match = re.fullmatch(r"(/api/models|/cdn)?/([^/]+/[^/]+)(?:/\w+/\w+/?(.*))?", path)
        repo = match and next((it for it in hub.repos if it.lower() == match[2].lower()), None)
        if not repo:
            return self.begin(401, {"X-Error-Code": "RepoNotFound"})
        if match[1] == "/api/models":
            siblings = [{"rfilename": name} for name in hub.repos[repo]]
            body = json.dumps({"id": repo, "sha": hub.commit_of(repo), "siblings": siblings}).encode()
            self.begin(200, {"Content-Length": len(body)})
            return self.wfile.write(body)
        if repo in hub.gated and not match[1] and "Authorization" not in self.headers:
            return self.begin(401, {"X-Error-Code": "GatedRepo"})
        content = hub.repos[repo][match[3]]
        if match[1] == "/cdn":
            return self.send_file(match[3], content[:-1] + b"?" if hub.is_damaging else content)
        headers = {
            "Location": f"http://localhost:{hub.server_port}/cdn{self.path}",
            "X-Repo-Commit": hub.commit_of(repo),
            "X-Linked-Etag": f'"{hashlib.sha256(content).hexdigest()}"',
            "X-Linked-Size": hub.claimed_size or len(content),
        }
        return self.begin(302, headers)

    def do_HEAD(self):
        self.do_GET()

    def send_file(self, name, content):
        start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        self.server.downloads.append((name, start))
        part = {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"} if start else {}
        self.begin(206 if start else 200, {"Content-Length": len(content) - start, **part})
        stall = self.server.stalls.pop(name, None)
        self.wfile.write(content[start:stall])
        if stall is not None:
            self.server.closed.wait()

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in {"Content-Length": 0, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass
