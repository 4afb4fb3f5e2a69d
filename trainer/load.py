"""What a job will ask of its ranks, from its records' lengths. Their memory is planned for that."""

from collections.abc import Sequence

from orarl.algorithm.selection import keep_budget
from orarl.models.files import ModelFiles
from orarl.trainer.step import Step
from orarl.types import Example
from orarl.workers.memory.estimate import Workload


def load_of(answered: Sequence[Example], limit: int, files: ModelFiles, step: Step | None) -> Workload:
    """`answered` are all examples, and `limit` is the most tokens that any reply may have."""
    longest = max(example.prompt.length for example in answered), limit
    sizes = {(item.kind, item.size, len(item.times)): item for e in answered for item in e.prompt.media}
    media = max(map(files.vision.feature_count, sizes.values())) if sizes else 0
    tools = any(example.prompt.is_multi_turn for example in answered)
    if step is None:
        return Workload(*longest, longest, media=media, tools=tools)
    source, method = step.context.source, step.context.config.algorithm
    oracles = [
        len(e.oracle.ids) + sum(b - a for a, b in e.oracle.supervised_turns) for e in source.examples if e.oracle
    ]
    samples = source.samples_per_prompt * method.samples
    selects = any(stage.name == "selection" for stage in step.stages) and len(oracles) == len(source.examples)
    return Workload(
        prompt=max(example.prompt.length for example in source.examples),
        reply=max([source.longest_reply * method.samples, *oracles]),
        answered=longest,
        groups=source.prompts_per_step,
        samples=samples,
        rows=keep_budget(samples, method.selection_prune_ratio) if selects else samples + method.oracle,
        whole_groups=step.context.objective.whole_groups,
        media=media,
        tools=tools,
    )
