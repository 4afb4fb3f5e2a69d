"""Models are found by name, on a stand-in for the Hub on loopback."""

import hashlib
import json
import re
from pathlib import Path

import pytest
from huggingface_hub import constants

from orarl.errors import InputError
from orarl.models.hub import locate
from tests.helpers.hub import QuietHandler, hub_server

OLD_COMMIT = "a" * 40
NEW_COMMIT = "b" * 40
FILE_NAMES = (
    "config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "chat_template.jinja",
    "model.safetensors",
    "LICENSE",
)


class RevisionHandler(QuietHandler):
    """Serves a model with two commits, in which every file holds the name of its commit."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.requests.append(path)
        match = re.search(r"/(?:revision|resolve|tree)/(\w+)", path)
        revision = match[1] if match else "main"
        commits = {"main": self.server.main_commit, "v1": OLD_COMMIT, OLD_COMMIT: OLD_COMMIT, NEW_COMMIT: NEW_COMMIT}
        if revision not in commits:
            self.respond({}, 404, {"X-Error-Code": "RevisionNotFound"})
            return

        commit = commits[revision]
        content = json.dumps({"commit": commit}).encode()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(path.encode()).hexdigest()}
        if "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(content), "oid": "0" * 40} for name in FILE_NAMES]
            self.respond(listing, 200, headers)
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in FILE_NAMES]
            self.respond({"id": "a/b", "sha": commit, "siblings": siblings}, 200, headers)
        elif "gated" in path:
            self.respond({}, 401, {"X-Error-Code": "GatedRepo"})
        else:
            self.respond(content, 200, headers)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hub_server(RevisionHandler, monkeypatch, tmp_path) as server:
        server.main_commit = OLD_COMMIT
        server.requests = []
        yield server


def test_a_cached_model_is_found_without_asking_the_hub(hub):
    folder = locate("a/b")
    assert {path.name for path in Path(folder).iterdir()} == set(FILE_NAMES)

    hub.main_commit = NEW_COMMIT
    hub.requests.clear()
    assert locate("a/b") == folder
    assert hub.requests == []


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja"])
def test_a_file_that_the_cache_lacks_is_named_offline_and_else_fetched_from_the_same_commit(hub, monkeypatch, name):
    folder = Path(locate("a/b"))
    hub.main_commit = NEW_COMMIT
    (folder / name).unlink()

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=f"{name}.*orarl.fetch"):
        locate("a/b")

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert locate("a/b") == str(folder)
    assert OLD_COMMIT in (folder / name).read_text()


def test_a_revision_is_honoured_and_then_found_offline(hub, monkeypatch):
    hub.main_commit = NEW_COMMIT
    assert Path(locate("a/b")).name == NEW_COMMIT
    assert Path(locate("a/b", revision="v1")).name == OLD_COMMIT

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Path(locate("a/b", revision="v1")).name == OLD_COMMIT


def test_an_unknown_revision_is_named(hub):
    with pytest.raises(InputError, match="revision.*v9"):
        locate("a/b", revision="v9")


def test_a_gated_model_says_how_to_get_access(hub):
    with pytest.raises(InputError, match="terms.*HF_TOKEN"):
        locate("a/gated")
