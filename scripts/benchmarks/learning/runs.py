"""Train and score the suite's runs. Each figure is written down when it is known, and is never measured again."""

import json
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from problems import PROBLEMS, Splits, real_data
from transformers import AutoModelForCausalLM, AutoTokenizer

import orarl
from orarl.runtime import atomic

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED: dict[str, Any] = {"actor.lr_schedule": "linear", "trainer.save_every": 0, "model.dtype": "float32"}
Figures = dict[str, Any]


class Runs:
    """The runs of one problem, by name. Figures go into `ledger`, and weights stay in `folder` until `discard`."""

    def __init__(self, problem: str, ledger: Path, study: str = "") -> None:
        self.problem, self.ledger, self.key = PROBLEMS[problem], ledger, Path(study, problem)
        self.folder = ledger.with_suffix(".runs") / self.key

    @cached_property
    def splits(self) -> Splits:
        return self.problem.splits()

    def once(self, name: str, measure: Callable[[], Figures]) -> Figures:
        key = (self.key / name).as_posix()
        if key not in self._known():
            figures = measure()  # which may add others
            lines = (f"{json.dumps(name)}: {json.dumps(own)}" for name, own in (self._known() | {key: figures}).items())
            atomic.write_text(self.ledger, "{\n" + ",\n".join(lines) + "\n}\n")
        return self._known()[key]

    def _known(self) -> dict[str, Figures]:
        return json.loads(self.ledger.read_bytes()) if self.ledger.exists() else {}

    def train(self, name: str, settings: dict[str, Any], records: list | None = None) -> orarl.Run:
        """`sft` gets only the labelled records, as it would learn from the others to skip its working."""
        folder, splits = self.folder / name, self.splits
        if (folder / "model").exists():
            return orarl.Run(folder)
        records = records or splits.labelled + splits.others * (settings["algorithm"] != "sft")
        settings = SHARED | self.problem.settings | settings
        run = orarl.train(settings.pop("model.path", MODEL), records, output_dir=folder, settings=settings)
        shutil.rmtree(run.path / "checkpoints")
        return run

    def score(self, name: str, settings: dict[str, Any] | None, split: str, **scoring: Any) -> Figures:
        """Of the run with these settings, or with None of the untrained model."""

        def measure() -> Figures:
            run = settings and self.train(name, settings)
            model, folder = str(run.model) if run else MODEL, self.folder / name / split
            records = getattr(self.splits, split)
            result = orarl.score(model, records, output_dir=folder, settings=self.problem.settings | scoring)
            replies = [
                json.loads(line)["response"] for line in (folder / "predictions.jsonl").read_bytes().splitlines()
            ]
            tokens = AutoTokenizer.from_pretrained(model)(replies, add_special_tokens=False).input_ids
            figures = {key: value for key, value in result.items() if key == "score" or "@" in key}
            figures["length"] = mean(map(len, tokens))
            if run:
                figures["seconds"] = sum(step["time/step_s"] for step in run.metrics)
                figures["updates"] = sum(step["actor/grad_norm"] > 0 for step in run.metrics)
            return figures | ({"text_loss": text_loss(model)} if split == "test" else {})

        return self.once(f"{name}-{split}", measure)

    def discard(self, name: str) -> None:
        shutil.rmtree(self.folder / name / "model", ignore_errors=True)

    def pace(self) -> Figures:
        """Seconds per step. Samples of a tuned model are shorter and more alike, so RL is timed on both kinds."""

        def measure() -> Figures:
            tuned = self.train("pace-sft", {"algorithm": "sft", "trainer.steps": 12, "actor.lr": 1e-4})
            runs = {"sft": tuned}
            for method in ("grpo", "orarl"):
                for name, model in ((method, MODEL), (f"{method}-tuned", tuned.model)):
                    settings = {"algorithm": method, "trainer.steps": 4, "actor.lr": 1e-5, "model.path": model}
                    runs[name] = self.train(f"pace-{name}", settings)
            for name in runs:
                self.discard(f"pace-{name}")
            return {name: median(step["time/step_s"] for step in run.metrics) for name, run in runs.items()}

        return self.once("pace", measure)


@torch.no_grad()
def text_loss(model: str) -> float:
    """Per token, on prose that no problem trains on: 24 of GSM8K's questions, with no chat template."""
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    texts = [record["question"] for record in real_data("gsm8k/test.jsonl")[:24]]
    rows = [torch.tensor([ids]) for ids in AutoTokenizer.from_pretrained(model)(texts).input_ids]
    total = sum(network(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in rows)
    return total / sum(ids.shape[1] - 1 for ids in rows)
