"""Turn the command line of `orarl compare` into one config for each arm and seed.

    algorithm=grpo trainer.seed=1,2 --arm slow actor.lr=1e-6 --arm fast actor.lr=1e-5,1e-4

gives three arms with two configs each: "slow", "fast actor.lr=1e-05" and "fast actor.lr=0.0001".
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

from orarl import redaction
from orarl.config.command_line import as_override, quoted
from orarl.config.schema import Config
from orarl.errors import InputError
from orarl.runtime.digests import text_digest
from orarl.trainer.run.settings import load_config

SEED = "trainer.seed"
OUTPUT_DIR = "trainer.output_dir"
DEFAULT_SEEDS = ["1", "2", "3"]
MAX_RUNS = 1000
MAX_FOLDER_NAME_LENGTH = 120

Grid = dict[str, list[str]]  # each key's values, in Hydra's grammar


def plan_arms(
    shared_words: Sequence[str], named_arms: Sequence[Sequence[str]], recipe: Path | None
) -> tuple[Path, dict[str, list[Config]]]:
    """Return the comparison's folder, and each arm's configs. Each of `named_arms` is a name, and then settings."""
    shared = _parse_grid(shared_words)
    seeds = shared.pop(SEED, DEFAULT_SEEDS)
    output_dirs = shared.pop(OUTPUT_DIR, None)
    folder = _resolve_folder(output_dirs[0] if output_dirs else _default_folder(shared, recipe))

    arms: dict[str, list[Config]] = {}
    for name, *words in named_arms or [[""]]:
        grid = _parse_grid(words)
        if "=" in name or SEED in grid or OUTPUT_DIR in grid:
            raise InputError(f"Write --arm NAME key=value ..., and put {SEED} and {OUTPUT_DIR} before the first --arm.")
        for label, overrides in _expand_grid(name, shared | grid):
            folder_name = _folder_name(label)
            if folder_name in map(_folder_name, arms):
                raise InputError(f"Two arms would share the folder of {label!r}. Give each a name with --arm.")
            if (len(arms) + 1) * len(seeds) > MAX_RUNS:
                raise InputError(f"That is more than {MAX_RUNS} runs. Compare fewer values or seeds.")
            arms[label] = []
            for seed in seeds:
                run_folder = folder / f"{folder_name}-seed{seed}"
                run_overrides = [*overrides, f"{SEED}={seed}", f"{OUTPUT_DIR}={quoted(str(run_folder))}"]
                arms[label].append(load_config(run_overrides, recipe=recipe))
    if len(arms) < 2:
        raise InputError("There is nothing to compare. Give a setting several values, as in algorithm=sft,grpo.")
    return folder, arms


def _parse_grid(words: Sequence[str]) -> Grid:
    grid = {}
    for word in words:
        if not re.match(r"\+*[\w.@/]+=", word):
            raise InputError(f"{word} is not a setting. Write key=value; an arm's name comes right after --arm.")
        override = OverridesParser.create().parse_override(as_override(word))
        if not override.is_sweep_override():
            values = [override.get_value_element_as_str()]
        elif override.is_discrete_sweep():
            # A range may be vast, and one value more than the limit is enough to refuse it.
            values = list(itertools.islice(override.sweep_string_iterator(), MAX_RUNS + 1))
        else:
            raise InputError(f"{word} names no values to compare. List them, as in a,b,c.")
        grid[override.get_key_element()] = list(dict.fromkeys(values))
    return grid


def _expand_grid(name: str, grid: Grid) -> Iterator[tuple[str, list[str]]]:
    """Yield the label and the overrides of each combination of values. A label names only the keys that vary."""
    for values in itertools.product(*grid.values()):
        overrides = []
        label_parts = [name] if name else []
        for key, value in zip(grid, values, strict=True):
            overrides.append(f"{key}={value}")
            if len(grid[key]) > 1:
                label_parts.append(value if key == "algorithm" else f"{key.lstrip('+')}={value}")
        yield redaction.redact(" ".join(label_parts)), overrides


def _default_folder(shared: Grid, recipe: Path | None) -> str:
    """Name the folder by what all arms have in common, so that a command with more arms or seeds finds it again."""
    fixed = sorted(f"{key}={values[0]}" for key, values in shared.items() if len(values) == 1)
    description = repr([fixed, recipe.name if recipe else None])
    return f"runs/compare-{text_digest(redaction.redact(description), length=8)}"


def _resolve_folder(value: str) -> Path:
    """Read a value of `trainer.output_dir` as a training command would, with its quotes and interpolations."""
    config = load_config([f"{OUTPUT_DIR}={value}"], train=False)
    return Path(str(config.trainer.output_dir))


def _folder_name(label: str) -> str:
    name = re.sub(r"[^\w.+-]+", "_", label.casefold()).strip("_.")
    return name[-MAX_FOLDER_NAME_LENGTH:]
