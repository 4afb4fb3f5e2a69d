"""Models by name, from a stand-in for the hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from orarl.errors import InputError
from orarl.models.hub import locate

OLD, NEW = "a" * 40, "b" * 40
NAMES = "config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors", "LICENSE"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(path := self.path.partition("?")[0])
        revision = re.search(r"/(?:revision|resolve|tree)/(\w+)", path)
        commit = {"main": self.server.main, "v1": OLD, OLD: OLD, NEW: NEW}.get(revision[1] if revision else "main")
        status, headers, body = 200, {"X-Repo-Commit": commit}, json.dumps({"commit": commit}).encode()
        if commit is None:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif "/tree/" in path:
            body = json.dumps([{"type": "file", "path": n, "size": len(body), "oid": "0" * 40} for n in NAMES]).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": "a/b", "sha": commit, "siblings": [{"rfilename": n} for n in NAMES]}).encode()
        elif "gated" in path:
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        self.send_response(status)
        for name, value in (
            headers | {"ETag": hashlib.sha1(path.encode()).hexdigest(), "Content-Length": len(body)}
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.main, server.asked, address = OLD, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja"])
def test_a_file_that_the_cache_lacks_is_fetched_from_the_same_commit_or_named(hub, monkeypatch, name):
    folder = Path(locate("a/b"))
    assert {path.name for path in folder.iterdir()} == {*NAMES}
    hub.main, hub.asked = NEW, []
    assert locate("a/b") == str(folder) and not hub.asked
    (folder / name).unlink()
    with monkeypatch.context() as patch, pytest.raises(InputError, match=f"lacks {name} in the cache.*orarl.fetch"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        locate("a/b")
    assert locate("a/b") == str(folder) and OLD in (folder / name).read_text()


def test_a_revision_is_honoured_and_then_found_offline(hub, monkeypatch):
    hub.main = NEW
    assert [Path(locate("a/b", revision=revision)).name for revision in (None, "v1")] == [NEW, OLD]
    with pytest.raises(InputError, match="has no revision v9"):
        locate("a/b", revision="v9")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Path(locate("a/b", revision="v1")).name == OLD


def test_a_gated_model_says_how_to_get_access(hub):
    with pytest.raises(InputError, match="Accept its terms.*HF_TOKEN"):
        locate("a/gated")
