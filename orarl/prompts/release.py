"""Word prompts as the OraRL authors' evaluation does, by calling their code in the clone that `data.release` names."""

import importlib.util
import re
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from string import ascii_uppercase
from types import ModuleType, SimpleNamespace
from typing import Any

from orarl.errors import InputError
from orarl.tasks.choices import options_of
from orarl.tasks.parsing import canonical_name
from orarl.tasks.video.segmentation import kind_of
from orarl.types import Messages, Record

CODE_FOLDER = Path("eval", "task")
BENCHMARKS = ("revsi", "vsi", "mmsi", "mindcube", "longvideobench")  # "revsi" contains "vsi", so it comes first
# For each task, the function in eval_prompt.py that takes only the question.
PROMPT_FUNCTIONS = {
    "temporal_grounding": "build_temporal_grounding_prompt",
    "spatial_grounding": "build_spatial_grounding_prompt",
    "spatial_temporal_grounding": "build_stvg_prompt",
    "tracking": "build_tracking_prompt",
}
_LEADING_MEDIA_MARKERS = re.compile(r"^(\s*<(image|video)>)+")


def apply_release_prompt(record: Record, release: str, media_root: Path) -> Record:
    """Return the record with the authors' whole prompt as its problem. Its media come before that prompt."""
    if not isinstance(record.problem, str):
        raise InputError(f"{record.where} is a conversation, and data.release words a bare question. Unset it.")
    question = _LEADING_MEDIA_MARKERS.sub("", record.problem).strip()
    try:
        row = _load_module(release, "canonical_data.py").adapt_canonical_row(record.fields, media_root)
        messages = _build_messages(release, record, question, {"question": question} | row)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{record.where}: the code in data.release={release} fails on it: {error!r}") from error

    answer = record.answer
    if _find_benchmark(row) == "mindcube" and isinstance(answer, int) and 0 <= answer < len(ascii_uppercase):
        answer = ascii_uppercase[answer]  # MindCube's label is the index of an option.
    return replace(record, problem=messages, answer=answer, is_whole_prompt=True)


def _find_benchmark(row: dict[str, Any]) -> str | None:
    names = " ".join(canonical_name(row.get(key)) for key in ("eval_task", "benchmark")).replace("_", "")
    return next((benchmark for benchmark in BENCHMARKS if benchmark in names), None)


def _build_messages(release: str, record: Record, question: str, row: dict[str, Any]) -> Messages:
    benchmark = _find_benchmark(row)
    if benchmark in ("vsi", "revsi") or (benchmark is None and record.task == "spatial_intelligence"):
        revsi = _load_module(release, "revsi/eval_revsi_vllm.py")
        if benchmark == "revsi":
            text = revsi.normalise_item(row, 0)["prompt"]
        else:
            text = _load_module(release, "eval_vllm.py").vsi_prompt(row)
        system_message, _ = revsi.build_conversation({"image_list": [], "prompt": text})  # Both benchmarks use it.
        return [system_message, {"role": "user", "content": text}]

    if benchmark in ("mmsi", "mindcube"):
        text, _ = _load_module(release, "eval_vllm.py").image_prompt(SimpleNamespace(task=benchmark), row)
    elif benchmark == "longvideobench":
        text, _ = _load_module(release, "eval_vllm.py").longvideobench_prompt(row)
    else:
        text = _build_task_prompt(release, record, question)
        if "<answer>" in question:  # The question already has its instruction.
            text = question
    return [{"role": "user", "content": text}]


def _build_task_prompt(release: str, record: Record, question: str) -> str:
    prompts = _load_module(release, "eval_prompt.py")
    if record.task == "video_qa":
        options = "\n".join(option.line for option in options_of(record.fields))
        if options:
            return prompts.build_video_qa_mc_prompt(question, options)
        return f"{question}\n{prompts.VIDEO_QA_MC_TAIL}"
    if record.task == "segmentation":
        return prompts.build_seg_prompt(question, kind_of(record))
    if record.task in PROMPT_FUNCTIONS:
        return getattr(prompts, PROMPT_FUNCTIONS[record.task])(question)
    raise InputError(f"{record.where} has the task {record.task}, for which data.release has no wording. Unset it.")


@cache
def _load_module(release: str, name: str) -> ModuleType:
    path = Path(release) / CODE_FOLDER / name
    if not path.is_file():
        raise InputError(f"data.release={release} has no {CODE_FOLDER / name}. Name a clone of HVision-NKU/OraRL.")
    spec = importlib.util.spec_from_file_location(f"orarl_release_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)

    # The authors' files put their own orarl and verl first on the path.
    search_path = list(sys.path)
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path[:] = search_path
    return module
