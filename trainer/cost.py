"""Estimate what a step and a validation cost, in tokens, and from that how long a run will take.

A prompt token's forward pass costs 1. Counting tokens, and not seconds, gives the same result on any machine.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from orarl.algorithm.prefix_groups import find_prefix_groups
from orarl.trainer.phase import Phase
from orarl.trainer.validation import ValidationSet

DECODED_TOKEN_COST = 2
TRAINED_TOKEN_COST = 3
MEASURED_EXAMPLES = 1000


class Lengths(NamedTuple):
    """The mean tokens of a phase's prompts and responses. Responses are taken to be as long as the labels."""

    prefix: int  # that all prompts share, such as a list of classes. A batch computes it once
    prompt: float  # after that prefix
    response: float


def mean_lengths(phase: Phase) -> Lengths:
    """Measure evenly spaced examples of a phase."""
    loader = phase.loader
    examples = loader.examples[:: 1 + len(loader.examples) // MEASURED_EXAMPLES]
    oracle_lengths = [len(example.oracle.ids) for example in examples if example.oracle]
    first_group, *other_groups = find_prefix_groups(example.prompt for example in examples)
    prefix = 0 if other_groups else first_group.prefix_length
    return Lengths(
        prefix=prefix,
        prompt=fmean(example.prompt.length for example in examples) - prefix,
        response=fmean(oracle_lengths) if oracle_lengths else loader.longest_response / 2,
    )


def step_cost(phase: Phase) -> float:
    """Return the cost of one of a phase's steps."""
    lengths = mean_lengths(phase)
    group_cost = TRAINED_TOKEN_COST * (lengths.prompt + lengths.response)
    if phase.config.algorithm.samples:
        sample_cost = (DECODED_TOKEN_COST + TRAINED_TOKEN_COST) * lengths.response
        group_cost = TRAINED_TOKEN_COST * lengths.prompt + phase.loader.samples_per_prompt * sample_cost
    return TRAINED_TOKEN_COST * lengths.prefix + phase.loader.prompts_per_step * group_cost


def validation_cost(validation: ValidationSet, phase: Phase) -> float:
    """Return the cost of a validation during a phase."""
    settings = validation.protocol.validation
    responses = 1 if settings.greedy_only else 1 + settings.k
    lengths = mean_lengths(phase)
    response_cost = responses * DECODED_TOKEN_COST * lengths.response
    prompts = {example.prompt for example in validation.examples}
    return lengths.prefix + sum(max(0, prompt.length - lengths.prefix) + response_cost for prompt in prompts)


def steps_left(phases: Sequence[Phase], global_step: int, total_steps: int) -> list[int]:
    """Return for each phase how many of its steps come after `global_step`."""
    return [max(0, min(phase.last_step, total_steps) - max(phase.steps_before, global_step)) for phase in phases]
