"""Time every feature from start to exit, through the command and through Python, beside its peer if it has one.

ORARL_DATA=... python scripts/benchmarks/features.py [FEATURE ...] [--sizes small large]

Each cell is a fresh process, so it includes imports, loading, and for training the checkpoint and the export.
"""

import argparse
import csv
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from commits import ROOT
from works import TEXT_MODEL

LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SFT_BATCH = 16
PREDICTED_TOKENS = 48
Settings = dict[str, Any]


class Feature(NamedTuple):
    """One job, at two sizes."""

    unit: str
    small: int
    large: int
    job: str  # the command, which also decides the Python call
    settings: Callable[[int, Path], Settings]  # given the size, and a folder for its files
    peer: str | None = None  # a function of `peers.py`


def write_rows(name: str, count: int, folder: Path, columns: tuple[str, str]) -> str:
    """Write a random part of a CSV of `ORARL_DATA` as prompts and answers."""
    with Path(os.environ["ORARL_DATA"], name).open(encoding="utf-8", newline="") as file:
        rows = random.Random(0).sample(list(csv.DictReader(file)), count)
    path = folder / f"{Path(name).stem}.jsonl"
    prompt, answer = columns
    path.write_text("".join(json.dumps({"prompt": row[prompt], "answer": row[answer]}) + "\n" for row in rows))
    return str(path)


def sft(count: int, folder: Path) -> Settings:
    return {
        "algorithm": "sft",
        "data.train_files": write_rows("e2e/devset.csv", count, folder, ("mr", "ref")),
        "data.task": "extractive_qa",
        "data.prompts_per_step": SFT_BATCH,
        "data.val_share": 0,
    }


def lora(count: int, folder: Path) -> Settings:
    return sft(count, folder) | {"model.lora_rank": 16}


def large_lora(count: int, folder: Path) -> Settings:
    settings = {"model.path": LARGE_MODEL, "algorithm": "orarl", "data.prompts_per_step": 4}
    return lora(count, folder) | settings | {"rollout.max_new_tokens": PREDICTED_TOKENS}


def banking(count: int, folder: Path) -> Settings:
    with Path(os.environ["ORARL_DATA"], "banking77/test.csv").open(encoding="utf-8", newline="") as file:
        classes = sorted({row["category"] for row in csv.DictReader(file)})
    return {
        "data.val_files": write_rows("banking77/test.csv", count, folder, ("text", "category")),
        "data.task": "classification",
        "data.fields.classes": classes,
    }


def validation(count: int, folder: Path) -> Settings:
    """One supervised step, and then one validation."""
    train_files = write_rows("banking77/train.csv", 4, folder, ("text", "category"))
    return banking(count, folder) | {
        "algorithm": "sft",
        "data.train_files": train_files,
        "validation.before_training": False,
    }


def predict(count: int, folder: Path) -> Settings:
    records = write_rows("e2e/testset_w_refs.csv", count, folder, ("ref", "mr"))
    return {"data.val_files": records, "rollout.max_new_tokens": PREDICTED_TOKENS}


def generated(name: str, settings: Settings) -> Callable[[int, Path], Settings]:
    common = {"algorithm": "orarl", "data.train_files": f"generated:{name}", "data.val_share": 0}
    return lambda steps, _: common | {"trainer.steps": steps} | settings


TOOL_SETTINGS = {"rollout.n": 4, "rollout.max_new_tokens": 384, "tools.max_turns": 4, "tools.max_turn_tokens": 84}
VIDEO_SETTINGS = {
    "model.path": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
    "media.max_frames": 4,
    "data.prompts_per_step": 1,
}
FEATURES = {
    "sft": Feature("records", 32, 320, "main", sft, peer="trl_sft"),
    "lora": Feature("records", 32, 320, "main", lora, peer="trl_sft"),
    "validation": Feature("records", 32, 512, "main", validation),
    "evaluate": Feature("records", 32, 512, "evaluate", banking),
    "predict": Feature("records", 16, 256, "predict", predict, peer="vllm_predict"),
    "export": Feature("M parameters", 135, 1700, "export", lambda size, folder: lora(SFT_BATCH, folder)),
    "tools": Feature("steps", 1, 3, "main", generated("linear_algebra", TOOL_SETTINGS)),
    "video": Feature("steps", 1, 6, "main", generated("shapes", VIDEO_SETTINGS)),
    "lora_1.7b": Feature("records", 4, 8, "main", large_lora),
}


def command_of(job: str, settings: Settings, folder: Path) -> list[str]:
    """Return the arguments of Python that run a job through its command."""
    settings = dict(settings)
    words = ["-m", f"orarl.{job}"]
    if job == "predict":
        words += [TEXT_MODEL, settings.pop("data.val_files"), str(folder / "responses.jsonl")]
    else:
        settings["trainer.output_dir"] = str(folder)
    return words + [
        f"{key}={json.dumps(value) if isinstance(value, list) else value}" for key, value in settings.items()
    ]


def call_of(job: str, settings: Settings, folder: Path) -> list[str]:
    """Return the arguments of Python that run a job through its Python call."""
    settings = dict(settings)
    model = settings.pop("model.path", TEXT_MODEL)
    if job == "main":
        records = settings.pop("data.train_files")
        call = f"train({model!r}, {records!r}, output_dir={str(folder)!r}, settings={settings!r})"
    elif job == "evaluate":
        records = settings.pop("data.val_files")
        call = f"score({model!r}, {records!r}, output_dir={str(folder)!r}, settings={settings!r})"
    else:
        records = settings.pop("data.val_files")
        call = f"generate({model!r}, map(json.loads, open({records!r})), settings={settings!r})"
    return ["-c", f"import json, orarl; orarl.{call}"]


def run(arguments: list[str]) -> str:
    """Run Python with these arguments, and return its seconds and its peak memory as a cell."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)  # unlike `process.wait`, this also gives the peak memory
    if status != 0:
        sys.exit(f"{arguments} failed.")
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 2**20:.1f} GiB"


def measure(feature: Feature, size: int, folder: Path) -> list[str]:
    """Return the cells of the command, the Python call and the peer."""
    settings = feature.settings(size, folder)
    output = folder / "output"
    if feature.job == "export":  # it has no Python call, and needs a run
        model = TEXT_MODEL if size == feature.small else LARGE_MODEL
        run(command_of("main", settings | {"model.path": model}, output))
        return [run(["-m", "orarl.export", str(output), "--to", str(folder / "model")]), "", ""]

    cells = []
    for arguments_of in (command_of, call_of):
        output.mkdir()
        cells.append(run(arguments_of(feature.job, settings, output)))
        shutil.rmtree(output)
    peer = [str(Path(__file__).with_name("peers.py")), str(feature.peer), json.dumps(settings), str(output)]
    return [*cells, run(peer) if feature.peer else ""]


def main() -> None:
    """Print a row for each feature and size."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("features", nargs="*", default=list(FEATURES), help=", ".join(FEATURES))
    parser.add_argument("--sizes", nargs="+", choices=("small", "large"), default=["small", "large"])
    arguments = parser.parse_args()
    print("| Feature | Size | Command | Python | Peer |\n|---|---|---|---|---|")
    for name in arguments.features:
        feature = FEATURES[name]
        for size in (getattr(feature, size_name) for size_name in arguments.sizes):
            with tempfile.TemporaryDirectory() as folder:
                cells = measure(feature, size, Path(folder))
            print(f"| `{name}` | {size} {feature.unit} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
