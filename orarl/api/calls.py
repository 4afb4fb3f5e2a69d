"""`orarl.train`, `orarl.score` and `orarl.generate`."""

from collections.abc import Mapping, Sequence
from typing import Any

from orarl.api.arguments import as_files, inside_users_process, make_config, with_source_name
from orarl.api.run import PathLike, Run
from orarl.data.columns import PROBLEM_KEYS
from orarl.errors import InputError


def train(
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
    callbacks: Sequence[Any] = (),
) -> Run:
    """Train `model`, and return the run. This is `Trainer(...).fit()`, which describes the arguments."""
    from orarl.api.trainer import Trainer

    with inside_users_process():
        trainer = Trainer(
            model,
            train,
            val,
            tokenizer=tokenizer,
            task=task,
            reward=reward,
            algorithm=algorithm,
            output_dir=output_dir,
            settings=settings,
            resume=resume,
            callbacks=callbacks,
        )
        return trainer.fit()


def score(
    model: PathLike,
    records: Any,
    *,
    task: Any = None,
    reward: Any = None,
    output_dir: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    source: str | None = None,
) -> dict[str, Any]:
    """Score a greedy response to each record, as `orarl evaluate` does. Return its `evaluation.json`.

    `source` names the source of the model's run whose settings the records get.
    """
    with inside_users_process():
        from orarl.jobs.evaluate import evaluate

        arguments = {
            "model.path": model,
            "data.val_files": with_source_name(as_files(records, "records"), source),
            "data.task": task,
            "reward.function": reward,
            "trainer.output_dir": output_dir,
        }
        return evaluate(make_config(arguments, settings, train=False))


def generate(
    model: PathLike,
    prompts: Any,
    *,
    task: Any = None,
    settings: Mapping[str, Any] | None = None,
    source: str | None = None,
) -> list[Any]:
    """Return a response to each prompt, which is text, chat messages, a record or a table's row.

    An export is prompted as in validation. Responses are greedy unless `settings` ask for samples, and with `rollout.n`
    above 1 each prompt gets a list of them.
    """
    if isinstance(prompts, str | dict):
        raise InputError("prompts is a single prompt. Put it in a list.")
    is_table = hasattr(prompts, "columns")  # iterating over a DataFrame gives the names of its columns
    if not is_table:
        prompts = list(prompts)
    if not len(prompts):
        return []

    with inside_users_process():
        from orarl.jobs.generate import generate as generate_job

        if is_table:
            order = list(range(len(prompts)))
            tables = [prompts]
        else:
            order, tables = _split_by_layout(prompts)
        files = [as_files(table, "prompts") for table in tables]
        arguments = {"model.path": model, "data.val_files": with_source_name(files, source), "data.task": task}
        has_no_columns = not is_table and not any(isinstance(prompt, dict) for prompt in prompts)
        generated = generate_job(make_config(arguments, settings, train=False), has_no_columns)

    results: list[Any] = [None] * len(order)
    for index, responses in zip(order, generated, strict=True):
        results[index] = responses if len(responses) > 1 else responses[0]
    return results


def _split_by_layout(prompts: list[Any]) -> tuple[list[int], list[list[dict[str, Any]]]]:
    """Split prompts into tables that one schema fits each. Also return each of their rows' index among the prompts."""
    records = [prompt if isinstance(prompt, dict) else {"prompt": prompt} for prompt in prompts]
    by_layout: dict[tuple[str, ...], list[int]] = {}
    for index, record in enumerate(records):
        layout = tuple(key for key in PROBLEM_KEYS if key in record)
        by_layout.setdefault(layout, []).append(index)
    order = [index for indices in by_layout.values() for index in indices]
    tables = [[records[index] for index in indices] for indices in by_layout.values()]
    return order, tables
