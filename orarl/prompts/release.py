"""Word records as the OraRL authors' evaluation does, by calling their code in the user's copy of their release."""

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
from orarl.tasks.parsing import canonical
from orarl.tasks.video.segmentation import kind_of
from orarl.types import Messages, Record

FOLDER = Path("eval", "task")
BUILDERS = {  # of a task, in eval_prompt.py; each takes the question alone
    "temporal_grounding": "build_temporal_grounding_prompt",
    "spatial_grounding": "build_spatial_grounding_prompt",
    "spatial_temporal_grounding": "build_stvg_prompt",
    "tracking": "build_tracking_prompt",
}


def worded(record: Record, release: str, media_root: Path) -> Record:
    """With their whole prompt as its problem. Its media come first."""
    if not isinstance(record.problem, str):
        raise InputError(f"{record.where} is a conversation, and data.release words a bare question. Unset it.")
    try:
        row = _module(release, "canonical_data.py").adapt_canonical_row(record.fields, media_root)
        question = re.sub(r"^(\s*<(image|video)>)+", "", record.problem).strip()
        messages = _messages(release, record, question, {"question": question} | row)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{record.where}: the code in data.release={release} fails on it: {error!r}") from error
    by_place = _benchmark(row) == "mindcube" and isinstance(record.answer, int) and 0 <= record.answer < 26
    answer = ascii_uppercase[record.answer] if by_place else record.answer
    return replace(record, problem=messages, answer=answer, complete=True)


def _benchmark(row: dict[str, Any]) -> str:
    names = "".join(canonical(row.get(key)).replace("_", "") + " " for key in ("eval_task", "benchmark"))
    return next((name for name in ("revsi", "vsi", "mmsi", "mindcube", "longvideobench") if name in names), "")


def _messages(release: str, record: Record, question: str, row: dict[str, Any]) -> Messages:
    benchmark, prompts = _benchmark(row), _module(release, "eval_prompt.py")
    if benchmark in ("vsi", "revsi") or (record.task == "spatial_intelligence" and not benchmark):
        revsi = _module(release, "revsi/eval_revsi_vllm.py")
        text = revsi.normalise_item(row, 0)["prompt"] if benchmark == "revsi" else _module(release).vsi_prompt(row)
        system, _ = revsi.build_conversation({"image_list": [], "prompt": text})  # both benchmarks have this one
        return [system, {"role": "user", "content": text}]
    if benchmark in ("mmsi", "mindcube"):
        text, _ = _module(release).image_prompt(SimpleNamespace(task=benchmark), row)
    elif benchmark == "longvideobench":
        text, _ = _module(release).longvideobench_prompt(row)
    elif record.task == "video_qa":
        options = "\n".join(option.line for option in options_of(record.fields))
        text = (
            prompts.build_video_qa_mc_prompt(question, options)
            if options
            else f"{question}\n{prompts.VIDEO_QA_MC_TAIL}"
        )
    elif record.task == "segmentation":
        text = prompts.build_seg_prompt(question, kind_of(record))
    elif record.task in BUILDERS:
        text = getattr(prompts, BUILDERS[record.task])(question)
    else:
        raise InputError(f"{record.where} has the task {record.task}, for which data.release has no wording. Unset it.")
    return [{"role": "user", "content": question if "<answer>" in question and not benchmark else text}]


@cache
def _module(release: str, name: str = "eval_vllm.py") -> ModuleType:
    path, searched = Path(release) / FOLDER / name, list(sys.path)
    if not path.is_file():
        raise InputError(f"data.release={release} has no {FOLDER / name}. Name a clone of HVision-NKU/OraRL.")
    spec = importlib.util.spec_from_file_location(f"orarl_release_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    try:
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    finally:
        sys.path[:] = searched  # their files put their own orarl and verl first
    return module
