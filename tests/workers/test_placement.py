"""Which rank gets a group, and which node gets a rank."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from orarl.batch import make_batch
from orarl.errors import InputError
from orarl.types import Media, Prompt
from orarl.workers.distributed.ray_cluster import Placement, place_ranks
from orarl.workers.placement import assign_groups, assign_rows, balance


def questions_on_one_document(seed, count):
    document = np.random.default_rng(seed).integers(3, 21, 105)
    return [Prompt(np.append(document, [3 + index] * 4)) for index in range(count)]


def ranks_of(prompts):
    return assign_groups(prompts, [prompt.length for prompt in prompts], world_size=2)


def test_the_costliest_item_goes_first_to_the_least_loaded_rank():
    assert balance([10, 100, 30, 50, 10], world_size=2) == [1, 0, 1, 1, 1]


def test_a_pinned_item_stays_and_counts_toward_its_ranks_load():
    assert balance([10, 100, 30], world_size=2, pinned={1: 1}) == [0, 1, 0]


def test_prompts_with_a_shared_prefix_go_to_one_rank():
    first = questions_on_one_document(seed=0, count=3)
    second = questions_on_one_document(seed=1, count=3)
    interleaved = [prompt for pair in zip(first, second, strict=True) for prompt in pair]
    assert ranks_of(interleaved) == [0, 1] * 3


def test_a_prefix_group_is_split_if_a_rank_would_idle():
    assert sorted(ranks_of(questions_on_one_document(seed=0, count=4))) == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("media", "expected"),
    [((), [0, 0, 1, 1, 1]), ((Media("image", "a", (1, 1)),), [0, 0, 0, 1, 1])],
    ids=["text moves", "media stay"],
)
def test_rows_are_balanced_again_by_their_sampled_tokens(media, expected):
    first = Prompt(np.arange(5), media)
    data = make_batch(
        uid=list("aabcd"),
        prompt=[first, first, Prompt(np.arange(6), media), Prompt(np.arange(7)), Prompt(np.arange(8))],
        rank=[0, 0, 0, 0, 1],
        attention_mask=[np.ones(length) for length in (40, 50, 60, 1, 2)],
    )
    assert assign_rows(data, world_size=2).tolist() == expected


@pytest.fixture
def cluster(monkeypatch):
    """Replace Ray with an idle cluster of the given nodes."""

    def set_nodes(*nodes):
        totals = {unit: sum(node.get(unit, 0) for node in nodes) for unit in ("CPU", "GPU")}
        state = SimpleNamespace(available_resources_per_node=lambda: dict(enumerate(nodes)))
        ray = SimpleNamespace(
            cluster_resources=lambda: totals,
            nodes=lambda: [{"Alive": True}] * len(nodes),
            _private=SimpleNamespace(state=state),
        )
        monkeypatch.setitem(sys.modules, "ray", ray)

    return set_nodes


@pytest.mark.parametrize(
    ("world_size", "expected"),
    [
        (None, Placement([4, 4], cpus_per_rank=4, gpu=True, one_node=False)),
        (2, Placement([2], cpus_per_rank=8, gpu=True, one_node=True)),
        (6, Placement([3, 3], cpus_per_rank=5, gpu=True, one_node=False)),
    ],
)
def test_ranks_are_spread_evenly_over_as_few_nodes_as_possible(cluster, world_size, expected):
    cluster({"CPU": 16, "GPU": 4}, {"CPU": 16, "GPU": 4})
    assert place_ranks(world_size) == expected


def test_without_gpus_there_are_as_many_ranks_as_nodes(cluster):
    cluster({"CPU": 8}, {"CPU": 4})
    assert place_ranks(None).world_size == 2


@pytest.mark.parametrize("world_size", [5, 9], ids=["uneven", "too many"])
def test_a_world_size_that_the_nodes_cannot_hold_is_refused(cluster, world_size):
    cluster({"CPU": 16, "GPU": 4}, {"CPU": 16, "GPU": 4})
    with pytest.raises(InputError, match=f"workers.world_size={world_size}"):
        place_ranks(world_size)


@pytest.mark.parametrize(("sampler_ranks", "actors", "samplers"), [(4, [4], [4]), (2, [3, 3], [1, 1])])
def test_samplers_get_whole_nodes_or_an_equal_part_of_each(cluster, sampler_ranks, actors, samplers):
    cluster({"CPU": 16, "GPU": 4}, {"CPU": 16, "GPU": 4})
    placements = place_ranks(None).split(sampler_ranks)
    assert [placement.ranks_per_node for placement in placements] == [actors, samplers]


def test_samplers_that_fit_neither_way_are_refused(cluster):
    cluster({"CPU": 16, "GPU": 4}, {"CPU": 16, "GPU": 4})
    with pytest.raises(InputError, match="workers.sampler_ranks=3"):
        place_ranks(None).split(3)
