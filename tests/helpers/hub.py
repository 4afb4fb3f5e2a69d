"""A stand-in for the Hugging Face Hub on loopback, which takes uploads and serves them again."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        name, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(.*)", path).groups()
        if name not in self.server.repositories:
            return self.answer({}, 404, {"X-Error-Code": "RepoNotFound"})
        repository = self.server.repositories[name]
        files = repository["files"]
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        if rest.startswith("/tree/"):
            self.answer(
                [{"type": "file", "path": p, "size": len(data), "oid": _oid(data)} for p, data in files.items()]
            )
        elif not rest.startswith("/resolve/"):
            siblings = [{"rfilename": path} for path in files]
            self.answer({"id": name, "private": repository["private"], "sha": commit, "siblings": siblings})
        elif (data := files.get(rest.split("/", 3)[3])) is None:
            self.answer({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            self.answer(data, 200, {"X-Repo-Commit": commit, "ETag": _oid(data)})

    do_HEAD = do_GET

    def do_POST(self):
        sent = [json.loads(line) for line in self.rfile.read(int(self.headers["Content-Length"])).splitlines()]
        name = "/".join(self.path.split("/")[3:5])
        if self.path.endswith("/repos/create"):
            name = f"{sent[0]['organization']}/{sent[0]['name']}"
            private = sent[0].get("private", sent[0].get("visibility") == "private")
            self.server.repositories.setdefault(name, {"private": private, "files": {}})
            self.answer({"url": f"{constants.ENDPOINT}/{name}"})
        elif "/preupload/" in self.path:
            modes = [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in sent[0]["files"]]
            self.answer({"files": modes})
        elif "/commit/" in self.path:
            files = self.server.repositories[name]["files"]
            for line in sent:
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            self.answer({"commitUrl": f"{constants.ENDPOINT}/{name}/commit/1", "commitOid": "1"})
        else:
            self.answer({})

    def answer(self, value, status=200, headers=None):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, text)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def serving(monkeypatch, cache):
    """Point the hub's client at the stand-in, and yield each repository's `private` and `files`, by its name."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories = {"me/open": {"private": False, "files": {}}}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "hf_ofTheStandIn0123456789")
        yield server.repositories
        server.shutdown()
