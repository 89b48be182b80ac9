"""A model hub on loopback, with the routes that the real client needs for a download."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "acme/model"


class Hub:
    """One repository. A request fails with `status` if its method and path contain any of `failing`."""

    def __init__(self):
        self.commits = {}
        self.branches = {}
        self.token = None  # which makes the repository private
        self.failing = []
        self.status = 500
        self.requests = []

    def commit(self, files, branch="main"):
        sha = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[sha] = files
        self.branches[branch] = sha
        return sha

    def answer(self, method, path, authorization):
        """Return a status, headers and a body."""
        self.requests.append(f"{method} {path}")
        if any(part in self.requests[-1] for part in self.failing):
            return self.status, {}, b""
        if REPO not in path or (self.token and authorization != f"Bearer {self.token}"):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        route, revision, name = [*path.partition(REPO)[2].strip("/").split("/", 2), "", ""][:3]
        revision = unquote(revision) or "main"
        sha = self.branches.get(revision, revision)
        if sha not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.commits[sha]
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if route == "tree":
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files]
            return 200, {}, json.dumps(tree).encode()
        if route != "resolve":
            return 200, {}, json.dumps({"id": REPO, "sha": sha}).encode()
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha}, b""
        return 200, {"X-Repo-Commit": sha, "ETag": f'"{digests[name]}"'}, files[name]


@contextmanager
def hosting():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(self.command, urlsplit(self.path).path, self.headers["authorization"])
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 32  # the client asks for eight files at once

    with Server(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
