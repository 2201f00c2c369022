"""A Hugging Face Hub on 127.0.0.1 that keeps its repositories in memory."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

TOKEN = "hf_mock"


def digest(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self, status, content=b"", headers=()):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(content)), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def do_GET(self):
        hub = self.server
        if "/tree/" in self.path:  # transformers looks for further chat templates
            return self.answer(200, [])
        repo, resolves, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        hub.asked += [repo] if resolves else []
        if repo not in hub.repos:
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        files = hub.repos[repo] if revision == "main" else hub.commits.get(revision)
        if files is None:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        hub.commits[digest(files)] = dict(files)
        commit = {"X-Repo-Commit": digest(files)}
        if name not in files:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound", **commit})
        self.answer(200, files[name], {"ETag": hashlib.sha1(files[name]).hexdigest(), **commit})

    do_HEAD = do_GET

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, {"error": "Invalid token"})
        if self.path == "/api/repos/create":
            request = json.loads(body)
            repo = "{organization}/{name}".format(**request)
            status = 409 if repo in hub.repos else 200
            hub.repos.setdefault(repo, {})
            hub.private.setdefault(repo, request.get("private") or request.get("visibility") == "private")
            return self.answer(status, {"url": f"{hub.url}/{repo}"})
        if "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer(200, {"files": [{**file, **mode} for file in json.loads(body)["files"]]})
        if "/commit/" in self.path:
            repo = self.path.removeprefix("/api/models/").partition("/commit/")[0]
            added = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.repos[repo] |= {file["path"]: base64.b64decode(file["content"]) for file in added}
            commit = digest(hub.repos[repo])
            return self.answer(200, {"commitUrl": f"{hub.url}/{repo}/commit/{commit}", "commitOid": commit})
        self.answer(200, {})


@contextmanager
def mock_hub(monkeypatch, cache):
    """The server, to which the hub's client then speaks, with an empty cache and a token of its own."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.repos, hub.commits, hub.private, hub.asked = {}, {}, {}, []
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        try:
            yield hub
        finally:
            hub.shutdown()
