"""Train and score the suite's runs. Each figure is written down when it is known, and is never measured again."""

import json
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from problems import PROBLEMS, Splits, read_real_data
from transformers import AutoModelForCausalLM, AutoTokenizer

import orarl
from orarl.runtime import atomic

Figures = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED_SETTINGS: dict[str, Any] = {
    "actor.lr_schedule": "linear",
    "trainer.save_every": 0,
    "model.dtype": "float32",
    "data.val_share": 0,
    "data.prompts_per_step": 4,
}
NUM_UNSEEN_TEXTS = 24


class Runs:
    """The runs of one problem, by name. Their figures go into one JSON file, and their models into `folder`."""

    def __init__(self, problem: str, figures_path: Path, study: str = "") -> None:
        self.problem = PROBLEMS[problem]
        self.figures_path = figures_path
        self.key_prefix = Path(study, problem)
        self.folder = figures_path.with_suffix(".runs") / self.key_prefix

    @cached_property
    def splits(self) -> Splits:
        """Return the problem's records. A study may replace them."""
        return self.problem.make_splits()

    def measure_once(self, name: str, measure: Callable[[], Figures]) -> Figures:
        """Return the figures that are stored under this name, and call `measure` for them if there are none."""
        key = (self.key_prefix / name).as_posix()
        if key not in self._read_figures():
            figures = measure()
            # The file is read again, since `measure` may have added other figures to it.
            self._write_figures(self._read_figures() | {key: figures})
        return self._read_figures()[key]

    def train(self, name: str, settings: dict[str, Any]) -> orarl.Run:
        """Return the finished run of this name, and train it first if need be."""
        folder = self.folder / name
        if (folder / "model").exists():
            return orarl.Run(folder)

        records = self.splits.labelled
        if settings["algorithm"] != "sft":  # from the unlabelled records, `sft` would learn to skip its working
            records = records + self.splits.unlabelled
        settings = SHARED_SETTINGS | self.problem.settings | settings
        model = settings.pop("model.path", MODEL)
        run = orarl.train(model, records, output_dir=folder, settings=settings)
        shutil.rmtree(run.path / "checkpoints")
        return run

    def score(self, name: str, settings: dict[str, Any] | None, split: str, **score_settings: Any) -> Figures:
        """Return the figures on a split of the run with these settings, or with None those of the untrained model."""
        return self.measure_once(
            f"{name}-{split}", lambda: self._train_and_score(name, settings, split, score_settings)
        )

    def delete_model(self, name: str) -> None:
        """Free the space that a run's weights take."""
        shutil.rmtree(self.folder / name / "model", ignore_errors=True)

    def step_seconds(self) -> Figures:
        """Return each method's seconds per step.

        The samples of a tuned model are shorter and more alike, so RL is also timed on one, as `METHOD-tuned`.
        """
        return self.measure_once("pace", self._time_steps)

    def _train_and_score(
        self, name: str, settings: dict[str, Any] | None, split: str, score_settings: dict[str, Any]
    ) -> Figures:
        run = None if settings is None else self.train(name, settings)
        model = MODEL if run is None else str(run.model)
        folder = self.folder / name / split
        records = getattr(self.splits, split)
        result = orarl.score(model, records, output_dir=folder, settings=self.problem.settings | score_settings)

        figures = {key: value for key, value in result.items() if key == "score" or "@" in key}  # such as pass@8
        figures["length"] = _mean_response_tokens(model, folder / "predictions.jsonl")
        if run is not None:
            figures["seconds"] = sum(metrics["time/step_s"] for metrics in run.metrics)
            figures["updates"] = sum(metrics["actor/grad_norm"] > 0 for metrics in run.metrics)
        if split == "test":
            figures["text_loss"] = _unseen_text_loss(model)
        return figures

    def _time_steps(self) -> Figures:
        sft_run = self.train("pace-sft", {"algorithm": "sft", "trainer.steps": 12, "actor.lr": 1e-4})
        runs = {"sft": sft_run}
        for method in ("grpo", "orarl"):
            settings = {"algorithm": method, "trainer.steps": 4, "actor.lr": 1e-5}
            runs[method] = self.train(f"pace-{method}", settings)
            runs[f"{method}-tuned"] = self.train(f"pace-{method}-tuned", settings | {"model.path": sft_run.model})
        for name in runs:
            self.delete_model(f"pace-{name}")
        return {name: median_step_seconds(run) for name, run in runs.items()}

    def _read_figures(self) -> dict[str, Figures]:
        if not self.figures_path.exists():
            return {}
        return json.loads(self.figures_path.read_bytes())

    def _write_figures(self, figures_by_key: dict[str, Figures]) -> None:
        """Write the file with one line for each key, which keeps its diffs short."""
        lines = [f"{json.dumps(key)}: {json.dumps(figures)}" for key, figures in figures_by_key.items()]
        atomic.write_text(self.figures_path, "{\n" + ",\n".join(lines) + "\n}\n")


def median_step_seconds(run: orarl.Run) -> float:
    """Return the median time of a run's steps."""
    return median(metrics["time/step_s"] for metrics in run.metrics)


def _mean_response_tokens(model: str, predictions: Path) -> float:
    responses = [json.loads(line)["response"] for line in predictions.read_bytes().splitlines()]
    tokenizer = AutoTokenizer.from_pretrained(model)
    return mean(len(ids) for ids in tokenizer(responses, add_special_tokens=False).input_ids)


@torch.no_grad()
def _unseen_text_loss(model_path: str) -> float:
    """Return the loss per token on prose that no problem trains on: some of GSM8K's questions, with no template."""
    model = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(model_path)
    texts = [record["question"] for record in read_real_data("gsm8k/test.jsonl")[:NUM_UNSEEN_TEXTS]]

    loss_sums = []
    total_tokens = 0
    for ids in tokenizer(texts).input_ids:
        input_ids = torch.tensor([ids])
        num_predicted = len(ids) - 1
        loss_sums.append(model(input_ids, labels=input_ids).loss.item() * num_predicted)
        total_tokens += num_predicted
    return sum(loss_sums) / total_tokens
