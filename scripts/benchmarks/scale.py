"""How time and memory grow: .venv/bin/python scripts/benchmarks/scale.py [PART ...]

Each figure comes from a fresh process. Linux only.
"""

import json
import os
import random
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

from orarl.runtime.process import prepare_process
from orarl.trainer.run.settings import load_config

TESTS = Path(__file__).parents[2] / "tests"


def memory(field: str) -> float:
    """MiB: VmRSS now, VmHWM at its peak, or VmSize."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def draws(folder: Path, rows: str) -> str:
    from orarl.data.curriculum import Mixture, Unlock
    from orarl.data.settings import SamplerConfig
    from orarl.trainer.prompt_loader import CurriculumCoverage

    levels, results = random.Random(0).choices([1, 2, 3], k=int(rows)), []
    for kind in (Mixture, Unlock):
        sampler = kind(levels, SamplerConfig(), 200, 0, True)
        coverage = CurriculumCoverage(sampler)
        times = []
        for step in range(200):
            start = time.perf_counter()
            coverage.add(sampler.draw(64, step))
            coverage.end_step(step)
            times.append(1000 * (time.perf_counter() - start))
        results.append(f"{kind.__name__} {mean(times):.2f} ms a step, at most {max(times):.1f}")
    return "; ".join(results)


def steps(folder: Path, count: str) -> str:
    from orarl.trainer.trainer import Trainer

    tiny, readings = runpy.run_path(str(TESTS / "helpers" / "tiny.py")), []
    rows = tiny["write_jsonl"](folder / "rows.jsonl", tiny["rows"](200))
    settings = (
        f"model.path={tiny['save_model'](folder / 'model')}",
        f"data.train_files={rows}",
        f"data.val_files={rows}",
        "validation.allow_overlap=true",
        "algorithm=orarl",
    )
    more = f"trainer.steps={count}", f"trainer.output_dir={folder}/run", "trainer.val_every=25", "trainer.save_every=25"
    config = load_config([*settings, *more, "rollout.max_new_tokens=8"])
    with Trainer(config, callbacks=[lambda *_: readings.append(memory("VmRSS"))]) as trainer:
        trainer.fit()
    return "MiB after step " + ", ".join(f"{step}: {readings[step - 1]:.1f}" for step in range(50, int(count) + 1, 50))


def prompts(folder: Path, length: str) -> str:
    """Sampling and an update on one prompt, as the memory over that of a short one."""
    from orarl.trainer.trainer import train

    tiny, peaks = runpy.run_path(str(TESTS / "helpers" / "tiny.py")), []
    shape = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 512, "max_position_embeddings": 20000}
    model = tiny["save_model"](folder / "model", **shape)
    for tokens in (16, int(length)):
        rows = tiny["write_jsonl"](folder / "rows.jsonl", [tiny["rows"](1)[0] | {"prompt": "say " * (tokens - 4)}])
        settings = f"model.path={model}", f"data.train_files={rows}", "data.prompts_per_step=1", "algorithm=orarl"
        train(load_config([*settings, f"trainer.output_dir={folder}/{tokens}", "rollout.max_new_tokens=16"]))
        peaks.append(memory("VmHWM"))
    return f"{peaks[1] - peaks[0]:.0f} MiB"


def predict(folder: Path, count: str) -> str:
    from orarl.jobs.predict import predict as predict_file

    tiny = runpy.run_path(str(TESTS / "helpers" / "tiny.py"))
    with (folder / "in.jsonl").open("w") as file:
        for number in range(int(count)):
            file.write(json.dumps({"id": number, "prompt": " ".join(random.choices(tiny["WORDS"], k=8))}) + "\n")
    settings = f"model.path={tiny['save_model'](folder / 'model')}", f"data.val_files={folder}/in.jsonl"
    start = time.perf_counter()
    predict_file(load_config([*settings, "rollout.max_new_tokens=2"], train=False), folder / "out.csv", "response")
    return f"{memory('VmHWM'):.0f} MiB at the peak, {time.perf_counter() - start:.0f} s"


class Sleeper:
    """Each step waits for up to 2 seconds. The reward is an episode's wait in all."""

    def reset(self, **_: Any) -> None:
        self.waited = 0.0

    def echo(self, times: int) -> str:
        """Wait.

        Args:
            times: Any number.
        """
        time.sleep(seconds := random.SystemRandom().uniform(0, 2))
        self.waited += seconds
        return "ho"

    def get_reward(self) -> float:
        return self.waited


def waits(folder: Path, count: str) -> str:
    from orarl.trainer.trainer import train

    sys.path.insert(0, str(TESTS.parent))
    agent = runpy.run_path(str(TESTS / "helpers" / "tiny_agent.py"))
    settings = agent["in_environment"](agent["save_model"](folder / "model"), f"env.factory={__file__}:Sleeper")
    more = (
        f"data.prompts_per_step={int(count) // 4}",
        "algorithm=orarl",
        "data.val_share=0",
        "tools.max_turns=10",
        "rollout.max_new_tokens=2000",
        "trainer.steps=4",
    )
    run = train(load_config([*settings, *more, "data.val_files=null", f"trainer.output_dir={folder}/run"]))
    pairs = (f"{step['time/rollout_s']:.1f} s for {step['reward/max']:.1f}" for step in run.history()[1:])
    return f"sampling against the slowest episode's own waits: {', '.join(pairs)}"


def limits(folder: Path, _: str) -> str:
    """With 1 GiB of address space to spare."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    from PIL import Image

    from orarl.data.media.plan import MediaPlanner
    from orarl.errors import InputError
    from orarl.trainer.inputs import read_split

    sys.path.append(str(TESTS.parent))
    runpy.run_path(str(TESTS / "helpers" / "tiny_vision.py"))["write_clip"](
        folder / "long.mp4", [0, 30000, 60000, 90000]
    )
    Image.new("1", (30000, 30000)).save(folder / "wide.png")
    pq.write_table(pa.table({"prompt": ["x" * 5_000_000], "answer": ["a"]}), folder / "text.parquet")
    with pq.ParquetWriter(
        folder / "group.parquet", pa.schema({"prompt": pa.string()}), use_dictionary=False, compression="zstd"
    ) as writer:
        writer.write_table(pa.table({"prompt": pa.chunked_array([pa.array(["x" * 10**6] * 100)] * 81)}))
    for name, head in {"row.jsonl": "", "row.csv": "prompt,answer\n", "file.json": ""}.items():
        (folder / name).write_text(head)
        os.truncate(folder / name, 5 * 10**9)
    (folder / "nesting.jsonl").write_text('{"prompt": ' + "[" * 10**7)
    for name, media in {"pixels": {"image": "wide.png"}, "length": {"video": "long.mp4"}}.items():
        (folder / f"{name}.jsonl").write_text(json.dumps({"prompt": "?", "answer": "a", **media}))
    resource.setrlimit(resource.RLIMIT_AS, (int(memory("VmSize") + 1024) * 2**20,) * 2)
    lines = []
    for path in sorted(path for path in folder.iterdir() if path.suffix not in (".mp4", ".png")):
        config, start = load_config([f"data.train_files={path}", "data.task=extractive_qa"]), time.perf_counter()
        try:
            MediaPlanner(config.media, 32, 2)(read_split(config, "train"))
            outcome = "NOT REFUSED"
        except InputError as error:
            outcome = str(error).replace(f"{folder}/", "")
        lines.append(f"\n  {time.perf_counter() - start:.2f} s: {outcome}")
    return "".join(lines)


PARTS: dict[str, tuple[Callable[[Path, str], str], list[Any]]] = {
    "draws": (draws, [100_000, 1_000_000]),
    "steps": (steps, [300]),
    "limits": (limits, ["all"]),
    "prompts": (prompts, [1600, 16000]),
    "waits": (waits, [64]),
    "predict": (predict, [10_000, 100_000]),
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        prepare_process()
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{sys.argv[2]} {sys.argv[3]}: {PARTS[sys.argv[2]][0](Path(scratch), sys.argv[3])}", flush=True)
    else:
        for part in sys.argv[1:] or PARTS:
            for size in PARTS[part][1]:
                subprocess.run([sys.executable, __file__, "--child", part, str(size)], check=True)
