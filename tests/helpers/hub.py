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


class QuietHandler(BaseHTTPRequestHandler):
    """A handler that logs nothing, and answers HEAD as it does GET."""

    def do_HEAD(self):
        self.do_GET()

    def respond(self, content, status=200, headers=None):
        """Send bytes as they are, and anything else as JSON."""
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class RepositoryHandler(QuietHandler):
    """Serves and changes `server.repositories`."""

    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        name, route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(.*)", path).groups()
        if name not in self.server.repositories:
            self.respond({}, 404, {"X-Error-Code": "RepoNotFound"})
            return

        repository = self.server.repositories[name]
        files = repository["files"]
        commit = _sha1(repr(sorted(files.items())).encode())
        if route.startswith("/tree/"):
            self._list_files(files)
        elif route.startswith("/resolve/"):
            file_name = route.split("/", 3)[3]  # after /resolve/REVISION/
            self._send_file(files.get(file_name), commit)
        else:
            siblings = [{"rfilename": file_name} for file_name in files]
            self.respond({"id": name, "private": repository["private"], "sha": commit, "siblings": siblings})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        messages = [json.loads(line) for line in body.splitlines()]
        if self.path.endswith("/repos/create"):
            self._create_repository(messages[0])
        elif "/preupload/" in self.path:
            self._choose_upload_modes(messages[0]["files"])
        elif "/commit/" in self.path:
            name = "/".join(self.path.split("/")[3:5])  # after /api/models/
            self._commit(name, messages)
        else:
            self.respond({})

    def _list_files(self, files):
        listing = [
            {"type": "file", "path": path, "size": len(data), "oid": _sha1(data)} for path, data in files.items()
        ]
        self.respond(listing)

    def _send_file(self, data, commit):
        if data is None:
            self.respond({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            self.respond(data, 200, {"X-Repo-Commit": commit, "ETag": _sha1(data)})

    def _create_repository(self, request):
        name = f"{request['organization']}/{request['name']}"
        private = request.get("private", request.get("visibility") == "private")
        self.server.repositories.setdefault(name, {"private": private, "files": {}})
        self.respond({"url": f"{constants.ENDPOINT}/{name}"})

    def _choose_upload_modes(self, files):
        modes = [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]
        self.respond({"files": modes})

    def _commit(self, name, operations):
        files = self.server.repositories[name]["files"]
        for operation in operations:
            value = operation["value"]
            if operation["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif operation["key"] == "deletedFile":
                del files[value["path"]]
        self.respond({"commitUrl": f"{constants.ENDPOINT}/{name}/commit/1", "commitOid": "1"})


def _sha1(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def hub_server(handler, monkeypatch, cache):
    """Start a server with this handler on loopback, point the Hub's client at it, and yield it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "hf_ofTheStandIn0123456789")
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def serving(monkeypatch, cache):
    """Point the Hub's client at the stand-in, and yield each repository's `private` and `files`, by its name."""
    with hub_server(RepositoryHandler, monkeypatch, cache) as server:
        server.repositories = {"me/open": {"private": False, "files": {}}}
        yield server.repositories
