"""`orarl.Trainer`: the trainer of `trainer/trainer.py`, built from Python arguments and run in the user's process."""

import signal
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from orarl import plugins
from orarl.api.arguments import as_files, make_config
from orarl.api.loaded_model import stored_model
from orarl.api.run import PathLike, Run
from orarl.errors import InputError, Stopped, brief
from orarl.jobs.export.scratch import remove_abandoned
from orarl.runtime.global_state import preserve_global_state, preserve_random_state
from orarl.trainer import trainer


class Trainer(trainer.Trainer):
    """Trains a model with `fit`, step by step with `step`, or in your own loop.

    A step is `rollout`, `score`, `advantages` and `update`. Use the trainer in a `with` block, which stops its workers
    at the end. Outside of one, `fit` does that.
    """

    def __init__(
        self,
        model: Any,
        train: Any = None,
        val: Any = None,
        *,
        tokenizer: Any = None,
        task: Any = None,
        reward: Any = None,
        algorithm: str | None = None,
        output_dir: PathLike | None = None,
        settings: Mapping[str, Any] | None = None,
        resume: bool = False,
        callbacks: Sequence[trainer.Callback] = (),
    ) -> None:
        """Check the arguments and load the model. If `output_dir` holds this run, go on from its last checkpoint.

        Args:
            model: A hub name, a folder, or a loaded transformers or peft model. A loaded one is copied, not changed.
            train: A path, a list of dicts, a `datasets.Dataset` or a DataFrame.
            val: The same, for validation.
            tokenizer: The tokenizer or processor of a loaded model.
            task: A task's name, or a subclass of `orarl.tasks.Task`.
            reward: A function, or a list of them.
            algorithm: A method's name, such as "grpo".
            output_dir: The run folder.
            settings: Any other config key, with its value.
            resume: Go on in `output_dir` although a function or class that was passed may have changed. Otherwise one
                counts as changed unless its whole pickle is equal, and the call is refused.
            callbacks: Functions that are called as `f(trainer, metrics)` after each step.
        """
        if not isinstance(callbacks, list | tuple) or not all(map(callable, callbacks)):
            raise InputError(f"callbacks={brief(callbacks)} is not a list of functions f(trainer, metrics). Pass one.")
        settings = dict(settings or {})
        self._in_with_block = False
        with ExitStack() as self._process_state:
            end_setup = self._process_state.enter_context(preserve_global_state())
            plugins.forget_user_code()  # it may have been edited since the last job
            with preserve_random_state(), stored_model(model, tokenizer, output_dir, settings) as model_arguments:
                arguments = {
                    **model_arguments,
                    "data.train_files": as_files(train, "train"),
                    "data.val_files": as_files(val, "val"),
                    "data.task": task,
                    "reward.function": reward,
                    "algorithm": algorithm,
                    "trainer.output_dir": output_dir,
                }
                config = make_config(arguments, settings, train=True)
                if config.trainer.dry_run:
                    raise InputError("trainer.dry_run gives no run to return. Use it with orarl train.")
                remove_abandoned()
                super().__init__(config, resume=resume, callbacks=callbacks)
            end_setup()  # what the user's own code changes from here on stays changed
            self._process_state = self._process_state.pop_all()
        weakref.finalize(self, self._process_state.close)

    def fit(self) -> Run:
        """Train to the end of the run, or until `stop` is called. Then save, and return the run."""
        if not self._in_with_block:
            with self:
                return self.fit()
        super().fit()
        return Run(self.run.path)

    def __enter__(self) -> "Trainer":
        self._in_with_block = True
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._in_with_block = False
        with self._process_state:
            super().__exit__(kind, error, traceback)

    def _on_stop_signal(self, stop: Stopped) -> None:
        """The run has saved. Now let the signal do what it would have done without us."""
        if stop.number != signal.SIGINT:
            self.close()
            signal.raise_signal(stop.number)
        raise KeyboardInterrupt from None
