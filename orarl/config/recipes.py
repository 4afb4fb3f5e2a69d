"""A recipe is a YAML file that holds only what it changes. The packaged defaults always lie under it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from orarl.config.help import groups
from orarl.config.schema import Config
from orarl.errors import InputError
from orarl.options import editable

SCHEMA = editable(Config)
PACKAGED, STORED = "config", "orarl_recipe"


def group_settings(group: str, name: str) -> Any:
    """What a choice such as `algorithm=grpo` sets."""
    own = OmegaConf.load(Path(__file__).parent / group / f"{name}.yaml")
    return own if group in own else {group: own}


def method_settings(name: str) -> dict[str, Any]:
    """What a built-in method has for each key that any of them sets."""
    own = (OmegaConf.to_container(OmegaConf.merge({}, group_settings("algorithm", n))) for n in groups()["algorithm"])
    keys = sorted({key for settings in own for key in _leaves(settings)} - {"algorithm.name"})
    merged = OmegaConf.merge(SCHEMA, group_settings("algorithm", name))
    values = {key: OmegaConf.select(merged, key) for key in keys}
    return {key: list(value) if OmegaConf.is_list(value) else value for key, value in values.items()}


def supervised(config: Config) -> Config:
    """The settings of a run's first steps: those of `algorithm=sft`, with nothing that the method adds to its loss."""
    sections = "algorithm", "maxent", "entropy", "reference", "teacher", "sampler"
    plain = {name: getattr(Config(), name) for name in sections}
    sft = {key: value for key, value in method_settings("sft").items() if key.startswith("algorithm.")}
    own: dict[str, Any] = {
        "algorithm.name": "sft",
        "actor.lr": config.trainer.sft_lr,
        "actor.schedule_steps": None,
        "actor.importance_cap": None,
        "actor.importance_bounds": [],
        "data.train_files": config.data.paths("train") or None,  # without their weights
        "data.file_weights": [],
        "data.group_by_task": False,
        "workers.sampler_ranks": 0,
    }
    return config.with_settings(plain).with_settings(sft | own)


def find_recipe(folder: str | None, name: str | None) -> Path | None:
    """The file that --config-dir and --config-name mean; None for the packaged defaults."""
    if folder is not None and not Path(folder).expanduser().is_dir():
        raise InputError(f"--config-dir {folder}: there is no such folder. Check the path.")
    found = _file(Path(folder or "").expanduser(), name or PACKAGED) if folder or name not in (None, PACKAGED) else None
    if found is None and name not in (None, PACKAGED):
        raise InputError(
            f"--config-name {name}: there is no such .yaml or .yml file in {Path(folder or '').absolute()}."
        )
    return found


def _file(folder: Path, name: str) -> Path | None:
    paths = (folder / f"{name}{ending}" for ending in (".yaml", ".yml", ""))
    return next((path for path in paths if path.is_file()), None)


def own_groups(folder: str | None, words: Sequence[str]) -> dict[str, set[str]]:
    """The words, such as `+experiment=small`, that choose among a user's own configs, and the keys they set."""
    found = {}
    for word in words if folder else ():
        group, _, choices = word.lstrip("+~").partition("=")
        place = Path(folder or "", group.partition("@")[0]).expanduser()
        if choices and group and group not in groups() and place.is_dir():
            paths = filter(None, (_file(place, name) for name in choices.strip("[]").split(",")))
            found[word] = {key for path in paths for key in _leaves(OmegaConf.load(path))} - {"defaults"}
    return found


def store_recipe(path: Path | None) -> tuple[str, set[str]]:
    """The name under which Hydra finds the recipe, and the keys that it sets."""
    if path is None:
        return PACKAGED, set()
    choices: dict[str, Any] = {}
    entries: list[Any] = []
    body = _flatten(path, choices, entries, ())
    overrides = [{f"override {group}": choice} for group, choice in choices.items()]
    given = {*_leaves(OmegaConf.to_container(body)), *choices}
    body.defaults = [PACKAGED, *entries, *overrides, "_self_"]
    ConfigStore.instance().store(STORED, body)
    return STORED, given


def _flatten(path: Path, choices: dict[str, Any], entries: list[Any], within: tuple[Path, ...]) -> Any:
    """A recipe's settings on top of those that it includes. Groups go to `choices`, what else it lists to `entries`."""
    if path in within:
        raise InputError(f"{path} includes itself under defaults. Remove that entry.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            own = OmegaConf.load(file)
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read as UTF-8 text: {error}") from error
    if not isinstance(own, DictConfig):
        raise InputError(f"{path} is not a recipe. Write sections, as in actor: {{lr: 1e-5}}.")
    layers, chosen = [], {}
    for entry in OmegaConf.to_container(OmegaConf.create(own.pop("defaults", None) or [])) or ():
        if isinstance(entry, dict) and (group := str(next(iter(entry))).removeprefix("override ")) in groups():
            chosen[group] = next(iter(entry.values()))
        elif entry == "_self_":
            layers.append(own)
        elif isinstance(entry, str) and entry != PACKAGED and "/" not in entry and (other := _file(path.parent, entry)):
            layers.append(_flatten(other, choices, entries, (*within, path)))
        elif entry not in (PACKAGED, "schema"):
            entries.append(entry)
    choices |= _take_choices(path, own, chosen)
    return OmegaConf.merge({}, *layers, *([] if any(layer is own for layer in layers) else [own]))


def _take_choices(path: Path, own: DictConfig, chosen: dict[str, Any]) -> dict[str, Any]:
    """`algorithm: sft` and `algorithm: {name: sft}` both choose the method, and likewise for the other groups."""
    for group, options in groups().items():
        section = own.get(group)
        if isinstance(section, str):
            name = own.pop(group)
        elif isinstance(section, DictConfig) and section.get("name") in options:
            name = section.pop("name")
            # A run's config.yaml spells its method out, which would overrule another method on the command line.
            for key, value in method_settings(name).items() if group == "algorithm" else ():
                if OmegaConf.select(own, key, default=...) == value:
                    del own[key.partition(".")[0]][key.partition(".")[2]]
        else:
            continue
        if chosen.setdefault(group, name) != name:
            raise InputError(f"{path} chooses both {chosen[group]} and {name} as its {group}. Remove one.")
    return chosen


def _leaves(tree: Any, prefix: str = "") -> Iterator[str]:
    for key, value in tree.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [f"{prefix}{key}"]


def as_choices(words: Sequence[str]) -> list[str]:
    """Overrides in which `algorithm.name=sft` has become `algorithm=sft`. A name of the user's own stays a label."""
    result = list(words)
    for place, word in enumerate(words):
        key, _, value = word.lstrip("+").partition("=")
        group, _, rest = key.partition(".")
        if rest == "name" and set(value.split(",")) <= set(groups().get(group, ())):
            if other := [w for w in words if w.startswith(f"{group}=") and w != f"{group}={value}"]:
                raise InputError(f"{word} and {other[0]} each choose the {group}. Remove one.")
            result[place] = f"{group}={value}"
    return result
