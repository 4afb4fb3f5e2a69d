"""Train several methods or settings on several seeds, and say which differences are shown. The same command resumes.

  python -m orarl.compare algorithm=sft,grpo,orarl trainer.output_dir=compared
  python -m orarl.compare --arm sft algorithm=sft --arm both algorithm=grpo trainer.sft_steps=20

An arm is one of the things compared. A setting with several values makes an arm of each; other settings are shared.
The seeds are trainer.seed=1,2,3 unless you name others. python -m orarl.main --help lists the settings.
"""

import argparse
import hashlib
import itertools
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

from orarl.cli import as_override, plain_errors, quoted
from orarl.config.loading import load_config
from orarl.config.recipes import find_recipe
from orarl.config.schema import Config
from orarl.errors import InputError, printable
from orarl.jobs.comparison import Comparison
from orarl.runtime import redaction
from orarl.runtime.process import prepare_process

SEED, FOLDER = "trainer.seed", "trainer.output_dir"
MOST_RUNS = 1000


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m orarl.compare", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("settings", nargs="*", metavar="key=value")
    add("--arm", action="append", nargs="+", default=[], metavar=("NAME", "key=value"), help="an arm and its settings")
    add("--baseline", metavar="NAME", help="the arm that the others are compared with (default: the first)")
    add("--metric", default="val/score", help="of validation; higher is better (default: val/score)")
    add("--discard-weights", action="store_true", help="delete each run's checkpoints and model once it is scored")
    add("--config-dir", "-cd", help="the folder of a recipe")
    add("--config-name", "-cn", help="its name")
    arguments = parser.parse_intermixed_args()
    prepare_process()
    with plain_errors():
        redaction.learn_arguments(sys.argv[1:])
        sys.argv[1:] = []  # trackers record the command line, which may hold a key
        recipe = find_recipe(arguments.config_dir, arguments.config_name)
        folder, arms = _arms(arguments.settings, arguments.arm, recipe)
        comparison = Comparison(folder, arms, arguments.baseline or next(iter(arms)), arguments.metric)
        try:
            comparison.run(arguments.discard_weights)
        finally:
            print(printable(comparison.summary()))


def _values(words: Sequence[str]) -> dict[str, list[str]]:
    """Each key's values, as Hydra writes them."""
    found = {}
    for word in words:
        if not re.match(r"\+*[\w.@/]+=", word):
            raise InputError(f"{word} is not a setting. Write key=value; an arm's name comes right after --arm.")
        parsed = OverridesParser.create().parse_override(as_override(word))
        if parsed.is_sweep_override() and not parsed.is_discrete_sweep():
            raise InputError(f"{word} names no values to compare. List them, as in a,b,c.")
        values = parsed.sweep_string_iterator() if parsed.is_sweep_override() else [parsed.get_value_element_as_str()]
        found[parsed.get_key_element()] = list(dict.fromkeys(itertools.islice(values, MOST_RUNS + 1)))
    return found


def _arms(words: list[str], named: list[list[str]], recipe: Path | None) -> tuple[Path, dict[str, list[Config]]]:
    """The comparison's folder, and each arm's config for each seed."""
    shared = _values(words)
    seeds, given_folder = shared.pop(SEED, ["1", "2", "3"]), shared.pop(FOLDER, None)
    fixed = sorted(f"{key}={values[0]}" for key, values in shared.items() if len(values) == 1)
    digest = hashlib.sha256(redaction.redact(repr([fixed, recipe and recipe.name])).encode()).hexdigest()[:8]
    choice = f"{FOLDER}={given_folder[0] if given_folder else f'runs/compare-{digest}'}"
    folder = Path(str(load_config([choice], train=False).trainer.output_dir))

    arms: dict[str, list[Config]] = {}
    for name, *own_words in named or [[""]]:
        own = _values(own_words)
        if "=" in name or own.keys() & {SEED, FOLDER}:
            raise InputError(f"Write --arm NAME key=value ..., and put {SEED} and {FOLDER} before the first --arm.")
        values = shared | own
        for chosen in itertools.product(*values.values()):
            settings = dict(zip(values, chosen, strict=True))
            varied = [_label(key, value) for key, value in settings.items() if len(values[key]) > 1]
            label = redaction.redact(" ".join(filter(None, [name, *varied])))
            if _slug(label) in map(_slug, arms):
                raise InputError(f"Two arms would share the folder of {label!r}. Give each a name with --arm.")
            if (len(arms) + 1) * len(seeds) > MOST_RUNS:
                raise InputError(f"That is more than {MOST_RUNS} runs. Compare fewer values or seeds.")
            overrides = [f"{key}={value}" for key, value in settings.items()]
            runs = ([f"{SEED}={seed}", f"{FOLDER}={quoted(f'{folder / _slug(label)}-seed{seed}')}"] for seed in seeds)
            arms[label] = [load_config([*overrides, *run], recipe=recipe) for run in runs]
    if len(arms) < 2:
        raise InputError("There is nothing to compare. Give a setting several values, as in algorithm=sft,grpo.")
    return folder, arms


def _label(key: str, value: str) -> str:
    return value if key == "algorithm" else f"{key.lstrip('+')}={value}"


def _slug(label: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", label.casefold()).strip("_.")[-120:]


if __name__ == "__main__":
    main()
