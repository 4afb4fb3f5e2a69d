import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import ModelCard, constants
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import orarl
from orarl import export
from orarl.serving import model_inputs
from tests import tiny
from tests.conftest import weights

SAVING = "trainer.save_every=1", "trainer.val_every=1", "trainer.keep_last=9"


@pytest.mark.parametrize("settings", [(), ("model.lora_rank=2",), ("model.dtype=bfloat16", "model.freeze=[layers.0]")])
def test_any_step_of_a_live_run_is_the_model_that_a_run_to_that_step_exports(train, script_command, tmp_path, settings):
    run, shorter = train(*SAVING, *settings), train("trainer.steps=2", *settings)
    with run.claimed():
        assert script_command(export, run.path, "--step", 2, "--to", "out")[0] == 0
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), weights(shorter), atol=0, rtol=0)
    for path in (shorter.path / "model").glob("*.json"):
        assert (tmp_path / "out" / path.name).read_bytes() == path.read_bytes()


def test_an_export_answers_as_validation_did_and_its_card_names_no_folder(train, script_command, tmp_path, base):
    run = train(*SAVING, "model.lora_rank=2")
    assert script_command(export, f"{run.path}:2", "--to", "merged")[0] == 0
    model, tokenizer = AutoModelForCausalLM.from_pretrained("merged"), AutoTokenizer.from_pretrained("merged")
    for row, answer in zip(tiny.rows(7), run.answers(2), strict=True):
        ids = model.generate(**(inputs := model_inputs(tmp_path / "merged", row)))[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(ids, skip_special_tokens=True) == answer["response"]
    card, step = ModelCard.load(tmp_path / "merged/README.md"), run.history()[2]
    assert f"| This model | {step['val/score']:.3f} ± {step['val/score_margin']:.3f} |" in card.text
    assert "`orarl`, with LoRA of rank 2" in card.text and "`train.jsonl`" in card.text
    assert str(tmp_path.parent) not in str(card)

    assert script_command(export, run.path, "--to", "adapter", "--adapter", "--dtype", "bfloat16")[0] == 0
    own, expected = (load_file(path / "adapter/adapter_model.safetensors") for path in (tmp_path, run.path))
    torch.testing.assert_close(own, {name: tensor.bfloat16() for name, tensor in expected.items()}, atol=0, rtol=0)

    settings = {"reward.processes": 0, "validation.greedy_only": False}
    result = orarl.score(f"{run.path}:2", tiny.rows(7), output_dir="scored", settings=settings)
    assert (result["score"], result["score_margin"]) == (step["val/score"], step["val/score_margin"])
    assert result["model"] == f"{run.path}:2" and result["majority@8"] <= result["pass@8"]


def test_refusals_cost_nothing(train, script_command, tmp_path, model_dir):
    run = train()
    for arguments, message in [
        (["--to", run.path], "is not empty"),
        (["--to", "out", "--step", "9"], "Use one of 3, last, best"),
        (["--to", "out", "--adapter"], "so it has none"),
        (["--to", "out", "--public"], "Add --upload"),
    ]:
        code, _, errors = script_command(export, run.path, *arguments)
        assert code == 2 and message in errors
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace(str(model_dir), str(tiny.save_model(tmp_path / "other", seed=1))))
    assert "no longer holds the weights" in script_command(export, run.path, "--to", "out")[2]
    assert not (tmp_path / "out").exists()


@pytest.fixture
def hub(monkeypatch):
    """A stand-in on loopback. It holds each repository's `private` and files."""
    repositories = {"me/open": {"private": False, "files": {}}}

    class Handler(BaseHTTPRequestHandler):
        def answer(self, value, status=200):
            self.send_response(status), self.end_headers(), self.wfile.write(json.dumps(value).encode())

        def do_GET(self):
            name = "/".join(self.path.partition("?")[0].split("/")[3:5])
            self.answer([] if "/tree/" in self.path else {"id": name, "private": repositories[name]["private"]})

        def do_POST(self):
            sent = [json.loads(line) for line in self.rfile.read(int(self.headers["Content-Length"])).splitlines()]
            name = "/".join(self.path.split("/")[3:5])
            if self.path.endswith("/repos/create"):
                name = f"{sent[0]['organization']}/{sent[0]['name']}"
                private = sent[0].get("private", sent[0].get("visibility") == "private")
                repositories.setdefault(name, {"private": private, "files": {}})
                self.answer({"url": f"{constants.ENDPOINT}/{name}"})
            elif "/preupload/" in self.path:
                self.answer(
                    {
                        "files": [
                            {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False}
                            for f in sent[0]["files"]
                        ]
                    }
                )
            elif "/commit/" in self.path:
                files = (line["value"] for line in sent if line["key"] == "file")
                repositories[name]["files"] |= {file["path"]: base64.b64decode(file["content"]) for file in files}
                self.answer({"commitUrl": f"{constants.ENDPOINT}/{name}/commit/1", "commitOid": "1"})
            else:
                self.answer({})

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_ofTheStandIn0123456789")
        yield repositories
        server.shutdown()


def test_an_upload_happens_only_when_asked_and_is_private(train, script_command, tmp_path, hub):
    run = train()
    assert script_command(export, run.path, "--to", "kept")[0] == 0 and list(hub) == ["me/open"]
    code, _, errors = script_command(export, run.path, "--to", "sent", "--upload", "me/new")
    assert code == 0, errors
    assert hub["me/new"] == {
        "private": True,
        "files": {path.name: path.read_bytes() for path in (tmp_path / "sent").iterdir()},
    }
    assert "is public" in script_command(export, run.path, "--to", "no", "--upload", "me/open")[2]
    assert not hub["me/open"]["files"]
    assert script_command(export, run.path, "--to", "open", "--upload", "me/open", "--public")[0] == 0
    assert hub["me/open"]["files"]
