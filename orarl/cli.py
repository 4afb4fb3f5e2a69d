"""What all commands share: one argument parser, and errors as one message with a non-zero exit code.

Help and a mistyped key must not wait for torch, so this module and the commands import their jobs only to run them.
"""

import argparse
import io
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from orarl import redaction
from orarl.config.command_line import as_override, quoted
from orarl.config.composition import explain, keys_of
from orarl.config.groups import as_choices, groups
from orarl.config.recipes import find_recipe, store_recipe, user_groups
from orarl.config.schema import KEYS, Config
from orarl.errors import InputError, RunError, Stopped, printable
from orarl.plugins import forget_user_code
from orarl.runtime.process import prepare_process

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130
OVERRIDE = re.compile(r"[+~]*[\w.@/]+=")
SETTING_OR_OPTION = re.compile(rf"{OVERRIDE.pattern}|~[\w.]+$|-")
HYDRA_OPTIONS_WITH_VALUE = ("--cfg", "-c", "--package", "-p", "--info", "-i")
RECIPE_SUFFIXES = (".yaml", ".yml")
MEMORY_ADVICE = (
    "Set memory.device_gb below what the device has, and the run plans for less; the same command then resumes. "
    "Unset any token budgets of your own. model.lora_rank=16 or more ranks save more."
)


class CommandParser(argparse.ArgumentParser):
    """The parser of `orarl NAME`. A command adds its arguments, and then calls `run`."""

    def __init__(self, name: str, description: str | None, epilog: str | None = None) -> None:
        super().__init__(
            prog=f"orarl {name}",
            description=description,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def add_settings(self) -> None:
        """Accept any number of `key=value`, as `settings`."""
        self.add_argument("settings", nargs="*", metavar="key=value", help="Set this key to this value.")

    def add_recipe_options(self) -> None:
        """Accept Hydra's options that name a recipe, as `config_dir` and `config_name`."""
        self.add_argument("--config-dir", "-cd", "--config-path", "-cp", help="Look for the recipe in this folder.")
        self.add_argument("--config-name", "-cn", help="Use the recipe of this name.")

    def run(self, job: Callable[[argparse.Namespace], None], words: Sequence[str] | None = None) -> None:
        """Parse the words, by default those of the command line, and call the job with the result."""
        words = sys.argv[1:] if words is None else words
        arguments = self.parse_intermixed_args(words)
        with _command_process(words):
            job(arguments)


def run_command(
    job: Callable[[Config], None],
    usage: str,
    train: bool = True,
    name: str = "train",
    file_keys: Sequence[str] = ("data.train_files",),
) -> None:
    """Run a command whose arguments are config overrides: call the job with the config, or with each of a multirun.

    The files on the command line are the values of `file_keys`, in order, but a YAML file is a recipe.
    Options that we do not know are Hydra's, such as `--multirun`.
    """
    words = sys.argv[1:]
    if "-h" in words or "--help" in words:
        print(usage.strip())
        return
    parser = CommandParser(name, usage)
    parser.allow_abbrev = False  # One of Hydra's options must not be taken for the start of one of ours.
    parser.add_recipe_options()
    parser.set_defaults(resume=None)
    if train:
        parser.add_argument("--resume", metavar="RUN")
    options, overrides = parser.parse_known_args(words)

    with _command_process(words), tempfile.TemporaryDirectory() as scratch:
        os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, so that we can word them.
        os.environ["ORARL_SWEEP_DIR"] = scratch  # Hydra writes a multirun's files there, and we need none of them.
        _run_with_hydra(job, options, _files_as_settings(overrides, file_keys, options), train)


def _files_as_settings(words: Sequence[str], file_keys: Sequence[str], options: argparse.Namespace) -> list[str]:
    """Write each file among the words as the setting that it stands for, and move a recipe into `options`."""
    unused_keys = [key for key in file_keys if key not in keys_of(words)]
    result = []
    for previous, word in pairwise(["", *words]):
        if SETTING_OR_OPTION.match(word) or previous in HYDRA_OPTIONS_WITH_VALUE:
            result.append(word)
        elif word in KEYS or word in groups():
            raise InputError(f"{word} needs a value, with no space before it. Write {word}=VALUE.")
        elif word.endswith(RECIPE_SUFFIXES) and not options.config_name:
            options.config_name = word
        elif unused_keys:
            result.append(f"{unused_keys.pop(0)}={quoted(word)}")
        else:
            raise InputError(
                f"{word} is one word too many. Write a setting as key=value, and several files as "
                f"{file_keys[-1]}=[a.csv,b.csv]."
            )
    return result


def _run_with_hydra(job: Callable[[Config], None], options: argparse.Namespace, words: list[str], train: bool) -> None:
    # A refusal to resume says to add trainer.start_from to the same command, which then starts a branch instead.
    resume = bool(options.resume) and "trainer.start_from" not in keys_of(words)
    if resume:
        words = [*words, _resume_override(options.resume, words)]

    config_name, given_keys = store_recipe(find_recipe(options.config_dir, options.config_name))
    keys_by_override = user_groups(options.config_dir, words)
    has_user_configs = bool(options.config_dir) or any(word.startswith("hydra.searchpath") for word in words)
    hydra_words = []
    for word in as_choices(words):
        if word in keys_by_override:
            given_keys |= keys_by_override[word]
        elif OVERRIDE.match(word):
            word = as_override(word, has_user_configs)
            given_keys |= keys_of([word])
        hydra_words.append(word)
    swept_keys = _swept_keys(hydra_words)
    exit_codes: dict[str, int] = {}  # of the failed jobs of a multirun, by what sets them apart

    @hydra.main(config_path="pkg://orarl.config", config_name=config_name, version_base="1.3")
    def run_job(composed: DictConfig) -> None:
        from orarl.trainer.run.settings import finalize

        _hide_command_line()
        is_multirun = HydraConfig.get().mode == RunMode.MULTIRUN
        try:
            with plain_errors():
                if is_multirun:
                    forget_user_code()  # No job may see the state that an earlier one left in it.
                swept = swept_keys if is_multirun else None
                job(finalize(composed, given_keys, train, swept, resume=resume, typed=keys_of(hydra_words)))
        except SystemExit as stop:
            # A multirun goes on after a job has failed, but not after a signal.
            if not is_multirun or stop.code not in (EXIT_FAILED, EXIT_BAD_INPUT):
                raise
            exit_codes[_describe_current_job(swept_keys)] = int(stop.code)

    sys.argv[1:] = ["--config-dir", options.config_dir, *hydra_words] if options.config_dir else hydra_words
    run_job()
    if exit_codes:
        message = f"These jobs failed, as said above: {'; '.join(exit_codes)}. The same command tries them again."
        _fail(message, min(exit_codes.values()))


def _resume_override(folder: str, words: Sequence[str]) -> str:
    """Return the override that `--resume FOLDER` stands for."""
    from orarl.trainer.run.folder import RunFolder

    if not RunFolder(Path(folder).expanduser()).exists():
        raise InputError(f"--resume {folder} is not a run folder. Name a run's trainer.output_dir.")
    if "trainer.output_dir" in keys_of(words) or "-m" in words or "--multirun" in words:
        raise InputError(f"--resume goes on in that one folder. For new runs from it, use trainer.start_from={folder}.")
    return f"trainer.output_dir={quoted(folder)}"


def _swept_keys(words: Sequence[str]) -> list[str]:
    """List the keys that are given several values."""
    overrides = [word for word in words if "=" in word[1:] and not word.startswith("-")]
    parsed = OverridesParser.create().parse_overrides(overrides)
    return [override.key_or_group for override in parsed if override.is_sweep_override()]


def _describe_current_job(swept_keys: Sequence[str]) -> str:
    swept_overrides = [word for word in HydraConfig.get().overrides.task if keys_of([word]) <= set(swept_keys)]
    return " ".join(swept_overrides) or "the only job"


@contextmanager
def _command_process(words: Sequence[str]) -> Iterator[None]:
    """Set up this process for a command with these arguments, and report any error in the block plainly."""
    prepare_process()
    with plain_errors():
        redaction.register_arguments(words)
        _hide_command_line()
        yield


def _hide_command_line() -> None:
    """Empty `sys.argv`, because trackers record the command line, which may hold a secret."""
    del sys.argv[1:]


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn an error in the block into one message and an exit. Only a fault in code gets a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A prompt that the terminal cannot show must not end a run.
    try:
        yield
    except InputError as error:
        _fail(error, EXIT_BAD_INPUT)
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        _fail(_explain_config_error(error), EXIT_BAD_INPUT)
    except Stopped as stop:
        sys.exit(stop.exit_code)
    except KeyboardInterrupt:
        _fail("interrupted.", EXIT_INTERRUPTED)
    except (RunError, OSError) as error:
        _fail(error, EXIT_FAILED)
    except Exception as error:
        if _is_out_of_memory(error):
            first_sentence, _, _ = str(error).partition(". ")
            _fail(f"out of memory ({first_sentence}). {MEMORY_ADVICE}", EXIT_FAILED)
        # Python's traceback would show any secret that the error quotes.
        print(printable(traceback.format_exc()), end="", file=sys.stderr)
        sys.exit(EXIT_FAILED)


def _explain_config_error(error: Exception) -> str:
    for candidate in (error, error.__cause__ or error.__context__):
        if isinstance(candidate, OmegaConfBaseException):
            return str(explain(candidate))
    message, _, _ = str(error).partition("Config search path")  # Hydra goes on to list its plugins.
    return message.strip()


def _is_out_of_memory(error: Exception) -> bool:
    """Recognise torch's errors by their text, as on a CPU it raises a plain `RuntimeError`."""
    return isinstance(error, MemoryError) or bool(re.search("out of memory|can't allocate memory", str(error)))


def _fail(message: object, exit_code: int) -> NoReturn:
    print(printable(f"Error: {message}"), file=sys.stderr)
    sys.exit(exit_code)
