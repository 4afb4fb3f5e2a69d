"""Turn what an earlier release stored of a run into today's format. No other module knows formats 1 and 2."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from orarl import plugins
from orarl.data import columns
from orarl.data.columns import TASK_KEYS
from orarl.data.entries import path_of
from orarl.data.sources import CANARY, expand
from orarl.options import TYPED_TEXTS, read_escapes
from orarl.runtime.redaction import HIDDEN
from orarl.tasks import find_task, task_of
from orarl.trainer.run.checkpoints import FORMAT, VALIDATION, with_new_draws
from orarl.trainer.run.fingerprint import (
    COLUMNS,
    DATA,
    MODEL,
    OBJECT,
    POOL,
    SOURCES,
    RunContents,
    RunFingerprint,
    as_text,
    changed_keys,
    code_references,
    digest,
    tokenizer_files,
    tokens_fingerprint,
    weights_fingerprint,
)
from orarl.trainer.run.folder import Length, RunFolder
from orarl.trainer.schedule import automatic_sft_steps
from orarl.types import Example, Record

Kept = dict[str, list[Any]]  # for each key, what the command asks for and what the run uses
State = dict[str, Any]
UNKNOWN = "not recorded"  # in an identity, in place of a digest that cannot be compared


def began_earlier(run: RunFolder) -> bool:
    """Tell whether the folder holds a run to resume that an earlier release began."""
    return run.marker()["began_in_format"] < FORMAT and bool(run.checkpoints.steps())


def kept_settings(run: RunFolder, defaults: Mapping[str, Any], methods: Mapping[str, Any]) -> Kept:
    """Return what an old run keeps, so that its command means what it meant then.

    `defaults` are today's, and `methods` holds the settings of the built-in method that the run names, if it does.
    """
    marker, saved = run.marker(), run.settings(defaults)
    if not saved:
        return marker["kept"]
    kept = _kept_from_format_1(saved, defaults, methods) if marker["format"] == 1 else dict(marker["kept"])
    kept["data.legacy_reading"] = [False, True]
    kept |= {key: [read_escapes(saved[key]), saved[key]] for key in TYPED_TEXTS if key in saved}
    return {key: pair for key, pair in kept.items() if pair[0] != pair[1] and key in defaults}


def _kept_from_format_1(saved: dict[str, Any], defaults: Mapping[str, Any], method: Mapping[str, Any]) -> Kept:
    """Format 1 had other defaults, ran some recipes as another method than they named, and ignored two settings."""
    changed = "actor.lr", "rollout.max_new_tokens", "data.min_oracle_reward", "reward.on_failure"
    kept = {key: [defaults[key], saved[key]] for key in changed}
    kept["actor.importance_cap"] = [None, saved["actor.importance_cap"] or 0.0]
    if method:
        parts = "oracle", "estimator", "collect", "stages", "loss", "scale_rewards"
        kept |= {key: [method[key], saved[key]] for key in (*(f"algorithm.{part}" for part in parts), "maxent.enabled")}
    if saved["data.task"] == "video_qa":  # multiple_choice was another name for it
        kept["data.task"] = ["multiple_choice", "video_qa"]
    if saved["model.lora_rank"]:
        kept["reference.ema"] = [saved["reference.ema"], False]
    if saved["sampler.task_ids"]:
        pool = "sampler.start", "sampler.end", "sampler.task_ids", "sampler.length"
        kept |= {key: [saved[key], defaults[key]] for key in saved if key.startswith("sampler.") and key not in pool}
    return kept


def earlier_settings(named: list[tuple[str, Any]], hidden: list[tuple[str, Any]]) -> Iterator[tuple[int, list]]:
    """Yield each old format with the settings that it would have named this command's folder after.

    `named` are today's, and `hidden` the same without their secrets.
    """
    # Format 1 named a run after its secrets too, had two other defaults, and one name for two tasks.
    then = [pair for pair in named if pair not in (("actor.lr", 3e-5), ("data.min_oracle_reward", 1e-6))]
    then = [("data.task", "video_qa") if pair == ("data.task", "multiple_choice") else pair for pair in then]
    for version, settings in ((1, then), (2, hidden)):
        yield version, settings
        yield version, [(key, _with_backslashes(value) if key in TYPED_TEXTS else value) for key, value in settings]


def _with_backslashes(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_backslashes, value))
    return value.replace("\n", r"\n").replace("\t", r"\t") if isinstance(value, str) else value


def stored_length(run: RunFolder, records: int) -> Length:
    """Return what the run's length was planned from. `records` is the number that were read, with the dropped ones."""
    marker = run.marker()
    if "length" in marker:
        return Length(**marker["length"])
    kept = records - len(_listed(run, "dropped_rows"))
    saved = run.settings(["trainer.sft_steps", "data.prompts_per_step"])
    supervised = saved.get("trainer.sft_steps", 0)
    if supervised == "auto":
        sampled = [row["step"] for row in run.history() if "reward/mean" in row]
        labelled = kept - len(_listed(run, "rows_without_oracle"))
        supervised = sampled[0] - 1 if sampled else automatic_sft_steps(labelled, saved["data.prompts_per_step"])
    return Length(supervised, kept)


def started_from(state: State, folder: Path) -> bool:
    """Tell whether a checkpoint of any format builds on the weights in this folder."""
    fingerprint = weights_fingerprint if state["format"] == FORMAT else sampled_weights_fingerprint
    return state["identity"][MODEL] == fingerprint(folder)


def sampled_weights_fingerprint(folder: Path) -> str:
    """Hash 64 stretches of each weight file, which is all that formats 1 and 2 know of a model."""
    sampled = hashlib.sha256()
    for path in sorted((*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin"))):
        with path.open("rb") as file:
            for part in range(64):
                file.seek(path.stat().st_size * part // 64)
                sampled.update(file.read(4096))
    return sampled.hexdigest()[:16]


def upgraded_state(
    run: RunFolder, state: State, contents: RunContents, identity: RunFingerprint, kept: Kept, finished: bool = False
) -> tuple[State, list[str]]:
    """Return a state in today's format, and what this release changes for its run. Nothing is written.

    Where the old fingerprints show a part to be the same as in `contents`, it gets today's fingerprint from `identity`.
    Where they do not, it keeps one that differs, so the usual checks then find the change.
    """
    if state["format"] == FORMAT:
        return state, []
    used = {key: value for key, (_, value) in kept.items()}
    fixed = _upgraded_settings(state["identity"], used, contents, identity)
    watched = identity.watched | _changed_code(run, state.get("watched", {}), contents)
    said = used if state["format"] == 1 else {key: used[key] for key in used.keys() - run.marker()["kept"].keys()}
    said.pop("data.legacy_reading", None)
    changes = []
    if said:
        changes.append(f"it keeps {', '.join(f'{key}={json.dumps(value)}' for key, value in sorted(said.items()))}")
    if finished:  # an unfinished run goes on, as it would have
        fixed |= {key: UNKNOWN for key in identity.fixed if key.startswith(OBJECT)}

    training = contents.training
    before = _trained_before(run, training.written) if state["format"] == 1 else training.written
    same_rows = fixed[DATA] == (tokens_fingerprint(before) if state["format"] == 1 else identity.fixed[DATA])
    untouched = _is_untouched(run, contents, "train")
    reasons = [] if same_rows or not _has_same_names(run, contents, "train") else _reasons(state, contents, untouched)
    if same_rows or reasons:
        fixed[DATA] = identity.fixed[DATA]
    if reasons and not untouched:  # the files may have changed as well
        watched[COLUMNS] = UNKNOWN
    changes += reasons

    upgraded = state | {"format": FORMAT, "identity": fixed, "watched": watched, "settled": state.get("settled", True)}
    upgraded["inputs"] = identity.inputs if same_rows or reasons else UNKNOWN
    if state["format"] == 1:
        same_pool = [example.prompt for example in before] == [example.prompt for example in training.examples]
        changes += _oracles_since_format_1(contents)
    else:
        same_pool = state["watched"][POOL] == identity.watched[POOL]
        plain = {_place(row) for rows in training.without_oracle.values() for row in rows}
        if same_rows and plain != set(map(_place, _listed(run, "rows_without_oracle"))):
            changes.append(f"other records have an oracle now, and {len(plain)} have none")
            upgraded = with_new_draws(upgraded, method=False)
    if reasons or (same_rows and not same_pool):
        changes.append("the order of draws starts anew")
        upgraded = with_new_draws(upgraded)

    saved_validation = state.get("watched", {}).get(VALIDATION)
    if contents.validation.examples and saved_validation not in (None, _validation_in_format_2(contents)):
        if finished and _is_untouched(run, contents, "val"):
            changes.append(f"{VALIDATION} would be others in this release")
        else:
            watched[VALIDATION] = saved_validation
    return upgraded, changes


def is_same_comparison_run(run: RunFolder, saved: State, contents: RunContents, identity: RunFingerprint) -> bool:
    """Tell whether a `compared.json` of format 1 describes the run that today's `identity` does."""
    state = {"format": 2, "identity": saved["fixed"], "watched": saved["watched"]}
    state, _ = upgraded_state(run, state, contents, identity, {}, finished=True)
    return not changed_keys(state["identity"] | state["watched"], identity.fixed | identity.watched)


def rewrite_states(run: RunFolder, old: State, new: State) -> None:
    """Write each checkpoint's state in today's format. `new` is what `upgraded_state` made of `old`, the newest."""

    def upgrade(state: State) -> State:
        if state["format"] == FORMAT:  # an earlier try was killed half-way
            return state
        # An earlier checkpoint that had another reward or validation set still has.
        others = {key: value for key, value in state.get("watched", {}).items() if value != old["watched"].get(key)}
        state = state | {"identity": new["identity"], "watched": new["watched"] | others, "inputs": new["inputs"]}
        state.setdefault("settled", True)
        if any(phase["draws"] is None for phase in (new, *new.get("earlier_phases", ()))):
            return with_new_draws(state, method=new["draws"] is None)
        return state

    old = {"watched": {}} | old
    run.checkpoints.rewrite_states(upgrade)


def _upgraded_settings(
    saved: Mapping[str, str], kept: Mapping[str, Any], contents: RunContents, identity: RunFingerprint
) -> dict[str, str]:
    settings = {key: json.loads(value) for key, value in saved.items() if " " not in key or key == SOURCES}
    fixed = {**saved, **as_text(settings | {key: value for key, value in kept.items() if key in identity.fixed})}
    fixed |= {key: now for key, now in identity.fixed.items() if _may_be(saved.get(key, ""), now)}
    for name, folder in contents.weights.items():
        if folder and saved.get(name, "").strip('"') == sampled_weights_fingerprint(folder):
            fixed[name] = identity.fixed[name]
    return identity.fixed | fixed


def _may_be(redacted: str, text: str) -> bool:
    """Tell whether hiding parts of `text` could have given `redacted`."""
    return bool(re.fullmatch(".+?".join(map(re.escape, redacted.split(HIDDEN))), text))


def _changed_code(run: RunFolder, saved: Mapping[str, str], contents: RunContents) -> dict[str, str]:
    """Return the old digest of each kind of code that differs from the copies which format 2 kept."""
    copies: dict[str, list[str]] = {}
    for path in (run.path / "setup" / "code").rglob("*.py"):
        copies.setdefault(path.name, []).append(path.read_bytes().decode(errors="backslashreplace"))

    def is_edited(path: Path) -> bool:
        text = path.read_bytes().decode(errors="backslashreplace")
        known = copies.get(path.name, []) if path.name != "__init__.py" else []
        return bool(known) and not any(_may_be(copy, text) for copy in known)

    return {
        kind: saved[kind]
        for kind, names in contents.code.items()
        if kind in saved
        and any(is_edited(path) for name in code_references(names) for path in plugins.source_files(name).values())
    }


def _validation_in_format_2(contents: RunContents) -> str:
    examples = contents.validation.examples
    sizes = [media.size for example in examples for media in example.prompt.media]
    sources = dict.fromkeys(
        (e.record.source_settings.reward, e.record.source_settings.max_new_tokens) for e in examples
    )
    of_sources = [as_text({"": list(source)}) for source in sources if any(source)]
    return digest([tokens_fingerprint(examples), contents.validation.limits, sizes, *of_sources])


def _paths(settings: Mapping[str, Any], split: str) -> list[str]:
    return list(map(path_of, settings.get(f"data.{split}_files") or ()))


def _has_same_names(run: RunFolder, contents: RunContents, split: str) -> bool:
    then, now = _paths(run.settings([f"data.{split}_files"]), split), _paths(contents.unchecked, split)
    return list(map(os.path.basename, then)) == list(map(os.path.basename, now))


def _is_untouched(run: RunFolder, contents: RunContents, split: str) -> bool:
    """Tell whether the split's files and the settings for them are as they were when the run last started.

    The old formats hold no digest of a file, so only its time can show that.
    """
    keys = [*contents.reading, *(key for key in contents.unchecked if split == "val" and key.startswith("validation."))]
    now = {**contents.unchecked, **contents.reading}
    if not _has_same_names(run, contents, split) or any(now[key] != then for key, then in run.settings(keys).items()):
        return False
    names = [name for source in _paths(now, split) for name in expand(source, f"data.{split}_files")]
    started = (run.path / "config.yaml").stat().st_mtime if (run.path / "config.yaml").exists() else 0
    references = code_references(name for names in contents.code.values() for name in names)
    code = [path for reference in references for path in plugins.source_files(reference).values()]
    tokenizer = tokenizer_files(Path(contents.files.folder))
    paths = [*map(Path, [*names, *contents.templates]), *code, *tokenizer]
    return all(path.stat().st_mtime <= started for path in paths if os.path.exists(path))


def _reasons(state: State, contents: RunContents, untouched: bool) -> list[str]:
    """Say why the same files now give other examples. With no reason, it is the files that changed."""
    counts = _fixes_since_format_1(contents) if state["format"] == 1 else {}
    reasons = [f"{reason} ({count})" for reason, count in counts.items() if count]
    return reasons or (["this release makes other prompts or labels of the same files"] if untouched else [])


def _oracles_since_format_1(contents: RunContents) -> list[str]:
    training, pattern = contents.training, contents.files.codec.pattern
    changes = [f"{len(rows)} records train without an oracle: {why}" for why, rows in training.without_oracle.items()]
    if spelled := sum(bool(e.oracle and pattern.search(e.oracle.written)) for e in training.examples):
        changes.append(f"oracles that spell a control token now hold it as text ({spelled})")
    return changes


def _listed(run: RunFolder, name: str) -> list[str]:
    path = run.path / f"{name}.jsonl"
    return [json.loads(line)["row"] for line in path.read_bytes().splitlines()] if path.exists() else []


def _place(where: str) -> str:
    """A record's file name and number, which stay when a project moves."""
    found = re.match(r"(.*? (?:line|row) \d+)(?::|$)", where, re.S)
    return PurePath(found[1]).name if found else where


def _trained_before(run: RunFolder, written: Sequence[Example]) -> list[Example]:
    """Format 1 also dropped the records whose oracle it could not use."""
    listed = _listed(run, "dropped_rows")
    exact = {text.partition(": ")[0] for text in listed} & {example.record.where for example in written}
    moved = set() if exact else set(map(_place, listed))
    return [e for e in written if e.record.where not in exact and _place(e.record.where) not in moved]


def _fixes_since_format_1(contents: RunContents) -> dict[str, int]:
    """Count the records or files that each fix concerns."""
    training, codec, template = contents.training, contents.files.codec, contents.files.turns.template
    sources = _paths(contents.unchecked, "train")
    files = [name for source in sources for name in expand(source, "data.train_files")]
    records = [example.record for example in training.written]
    guesses = (next(filter(None, (find_task(str(r.fields.get(key))) for key in TASK_KEYS)), r.task) for r in records)
    return {
        "files that orarl.prepare held out are no longer trained on": sum(
            Path(name).match(CANARY) and name not in sources for name in files
        ),
        "tasks now follow data.task, not a loose column": sum(
            g != r.task for g, r in zip(guesses, records, strict=True)
        ),
        "prompts that spell a control token now hold it as text": sum(
            bool(codec.pattern.search(f"{record.text} {record.fields.get('options')}")) for record in records
        ),
        "prompts or oracles now follow the record's layout and the model's template": sum(
            template.tells_date or _is_read_anew(record) for record in records
        ),
        "tools are now offered and called as the model's template does": sum(
            bool(e.prompt.tools) for e in training.written
        )
        * template.takes_calls,
        "records without media now have the task multiple_choice": sum(r.task == "multiple_choice" for r in records),
        "files have rows in the wrong units or without a question, which are dropped": sum(
            len(training.dropped.get(reason, ())) for reason in ("empty prompt", "label in the wrong units")
        ),
    }


def _is_read_anew(record: Record) -> bool:
    """Whether it has something that format 1 left out or misread."""
    fields = {name: value for name, value in columns.by_folded_name(record.fields).items() if value is not None}
    unread = (
        *columns.SYSTEM_KEYS,
        *columns.CONTEXT_KEYS,
        *columns.OPTION_KEYS,
        *columns.LAYOUT_KEYS,
        "tools",
        "metadata",
    )
    if fields.keys() & {*unread} or len(fields.keys() & {*columns.PROBLEM_KEYS}) > 1:
        return True
    if any(isinstance(value, columns.ClassIndex) for value in fields.values()) or len(fields) < len(record.fields):
        return True
    instruction, label = task_of(record).instruct(record), str(record.answer)
    if isinstance(record.problem, str):  # format 1 gave it the instruction, and messages none
        worded = bool(record.added) and record.added != f"\n{instruction}"
        prompt = worded or (record.task != "math" and bool(instruction) and not record.added)
    else:
        turns = [*record.problem, *filter(None, [record.ending.reply])]
        prompt = bool(record.added) or any(len(turn) > 2 or not isinstance(turn["content"], str) for turn in turns)
        prompt |= bool(
            record.ending.assistant_prefill or (record.ending.reply and record.ending.reply["content"] != record.answer)
        )
    patterns = {"math": r"[^ -~\n]|\d[eE]|\*|(\\boxed|####).*(\\boxed|####)", "temporal_grounding": r"\d:\d"}
    return prompt or bool(re.search(patterns.get(record.task, "(?!)"), f"{label} {fields.get('solution')}", re.S))
