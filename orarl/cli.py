"""What the commands share: Hydra's command line, and errors as one message with a non-zero exit."""

import argparse
import io
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from orarl.config.help import groups, help_text
from orarl.config.loading import explain, finalize, is_argument, keys_of, unknown_key
from orarl.config.recipes import as_choices, find_recipe, own_groups, store_recipe
from orarl.config.schema import KEYS, Config
from orarl.errors import InputError, RunError, Stopped, printable
from orarl.runtime import redaction
from orarl.runtime.process import prepare_process

TEXTS = "data.oracle_template", "data.instruction", "data.system_prompt", "teacher.hint"
MEMORY_ADVICE = (
    "Set memory.device_gb below what the device has, and the run plans for less; the same command then resumes. "
    "Unset any token budgets of your own. model.lora_rank=16 or more ranks save more."
)


def run_command(job: Callable[[Config], None], usage: str, train: bool = True) -> None:
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(help_text(usage))
        return
    prepare_process()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and the wording is ours
    with plain_errors(), tempfile.TemporaryDirectory() as scratch:
        os.environ["ORARL_SWEEP_DIR"] = scratch
        redaction.learn_arguments(sys.argv[1:])
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--config-dir", "-cd", "--config-path", "-cp")
        parser.add_argument("--config-name", "-cn")
        if train:
            parser.add_argument("--resume")
        flags, words = parser.parse_known_args()
        # A refusal to resume says to add trainer.start_from to the command, which then makes a branch.
        if resume := "trainer.start_from" not in keys_of(words) and getattr(flags, "resume", None):
            words.append(_resumed(resume, words))
        name, given = store_recipe(find_recipe(flags.config_dir, flags.config_name))
        own = own_groups(flags.config_dir, words)
        given = given.union(*own.values())
        words = [as_override(w) if re.match(r"[+~]*[\w.@/]+=", w) and w not in own else w for w in as_choices(words)]
        parsed = OverridesParser.create().parse_overrides([word for word in words if re.match(r"[^-].*=", word)])
        swept = [override.key_or_group for override in parsed if override.is_sweep_override()]
        sys.argv[1:] = [*(["--config-dir", flags.config_dir] if flags.config_dir else []), *words]

        given |= keys_of([word for word in words if word not in own])
        failures: dict[str, int] = {}

        @hydra.main(config_path="pkg://orarl.config", config_name=name, version_base="1.3")
        def one_job(composed: DictConfig) -> None:
            sys.argv[1:] = []  # trackers record the command line, which may hold a key
            multirun = HydraConfig.get().mode == RunMode.MULTIRUN
            if multirun:
                from orarl.runtime.global_state import (
                    forget_user_code,  # transformers takes seconds, and a wrong key should not wait
                )

                forget_user_code()
            try:
                with plain_errors():
                    varied = swept if multirun else None
                    job(finalize(composed, given, train, varied, resume=bool(resume), typed=keys_of(words)))
            except SystemExit as end:
                if not multirun or end.code not in (1, 2):  # a signal ends them all
                    raise
                chosen = (word for word in HydraConfig.get().overrides.task if keys_of([word]) <= {*swept})
                failures[" ".join(chosen) or "the only job"] = int(end.code)

        one_job()
        if failures:
            _fail(
                f"These jobs failed, as said above: {'; '.join(failures)}. The same command tries them again.",
                min(failures.values()),
            )


def _resumed(folder: str, words: list[str]) -> str:
    if not os.path.isfile(os.path.join(os.path.expanduser(folder), "run.json")):
        raise InputError(f"--resume {folder} is not a run folder. Name a run's trainer.output_dir.")
    if "trainer.output_dir" in keys_of(words) or {"-m", "--multirun"} & {*words}:
        raise InputError(f"--resume goes on in that one folder. For new runs from it, use trainer.start_from={folder}.")
    return f"trainer.output_dir={quoted(folder)}"


def as_override(word: str) -> str:
    """An override as people type it, in Hydra's grammar."""
    key, _, value = word.partition("=")
    name = key.lstrip("+~")
    if name in groups() and value not in groups()[name] and "," not in value and not _has_own_configs():
        raise InputError(f"{word} is not one of {', '.join(groups()[name])}.")
    if is_argument(name):
        key = key if key != name else f"++{name}"  # free-form arguments need no +
    elif name not in KEYS and not name.startswith("hydra") and not any(k.startswith(name + ".") for k in KEYS):
        raise unknown_key(name)
    elif name == "trainer.trackers" and re.fullmatch(r"\w+", value):
        value = f"[{value}]"
    elif name in TEXTS and not value.startswith(("'", '"', "${")) and value != "null":
        value = quoted(value)  # its braces and commas are never Hydra's
    try:
        OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException as error:
        if re.search(r"""[,'"\[\]{}\\]""", value):
            raise InputError(
                f"Hydra cannot read {word}. Quote each value twice, for the shell and for Hydra: "
                f"""{name}='"é, x"', or for a list {name}='["é, x","y"]'."""
            ) from error
        value = f'"{value}"'  # accents and the like, where nothing else could be meant
    return f"{key}={value}"


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _has_own_configs() -> bool:
    return any(word.startswith(("-cd", "--config-dir", "hydra.searchpath")) for word in sys.argv)


@contextmanager
def plain_errors() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that cannot show a prompt must not end the command
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except InputError as error:
        _fail(error, 2)
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        cause = error.__cause__ or error.__context__
        found = next((e for e in (error, cause) if isinstance(e, OmegaConfBaseException)), None)
        _fail(explain(found) if found else str(error).partition("Config search path")[0].strip(), 2)
    except Stopped as stop:
        sys.exit(stop.exit_code)
    except KeyboardInterrupt:
        _fail("interrupted.", 130)
    except (RunError, OSError) as error:
        _fail(error, 1)
    except Exception as error:
        if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
            _fail(f"out of memory ({str(error).partition('. ')[0]}). {MEMORY_ADVICE}", 1)
        print(printable(traceback.format_exc()), end="", file=sys.stderr)  # a fault in code, which may quote a key
        sys.exit(1)


def _fail(message: object, code: int) -> NoReturn:
    print(printable(f"Error: {message}"), file=sys.stderr)
    sys.exit(code)
