"""The worked examples in the docstrings of `workers/model/`, so that they stay true."""

import torch

from orarl.workers.backends import Backend
from orarl.workers.model import attention, convolution, policy, recurrent
from orarl.workers.model.decoding import DecodeBatch
from orarl.workers.model.packing import Pack, Segment, build_tree

CPU = torch.device("cpu")


def make_segment(length, parent=None):
    return Segment(torch.zeros(length, dtype=torch.long), parent)


def make_tree():
    """Return the segments [p0 p1 p2], [a0 a1], [x0], [y0 y1] and [b0] of the example in `packing`."""
    prompt = make_segment(3)
    a = make_segment(2, prompt)
    return [prompt, a, make_segment(1, a), make_segment(2, a), make_segment(1, prompt)]


def make_pack_of_two_responses():
    prompt = make_segment(3)
    return Pack([prompt, make_segment(1, prompt), make_segment(2, prompt)], CPU, Backend())


def test_rows_share_a_segment_only_if_they_have_enough_in_common():
    paths = build_tree([(1, 2, 3, 4), (1, 2, 5), (1, 9)], parent=None, min_shared=2)
    assert [segment.ids.tolist() for segment in paths[1, 2, 3, 4]] == [[1, 2], [3, 4]]
    assert [segment.ids.tolist() for segment in paths[1, 9]] == [[1, 9]]
    assert paths[1, 2, 5][0] is paths[1, 2, 3, 4][0]


def test_a_packed_token_has_the_position_id_of_its_row():
    pack = Pack(make_tree(), CPU, Backend())
    assert pack.positions.tolist() == [[0, 1, 2, 3, 4, 5, 5, 6, 3]]


def test_a_response_sees_its_ancestors_and_not_its_siblings():
    nodes = attention._describe_bundle(make_tree()[1:])
    mask = attention._tree_mask(nodes, n_past=3, window=None, like=torch.zeros(0))
    assert (mask == 0).int().tolist() == [
        [1, 1, 1, 1, 0, 0, 0, 0, 0],
        [1, 1, 1, 1, 1, 0, 0, 0, 0],
        [1, 1, 1, 1, 1, 1, 0, 0, 0],
        [1, 1, 1, 1, 1, 0, 1, 0, 0],
        [1, 1, 1, 1, 1, 0, 1, 1, 0],
        [1, 1, 1, 0, 0, 0, 0, 0, 1],
    ]


def test_each_token_is_predicted_by_the_one_before_it_in_its_row():
    segments = make_tree()
    prompt, a, _, y, _ = segments
    offsets = Pack(segments, CPU, Backend()).offsets()
    assert policy._find_predictors([policy._RowPath(prompt, [a, y])], offsets) == [2, 3, 4, 6, 7]


def test_the_index_tensors_of_linear_attention():
    schedule = recurrent._Schedule(make_pack_of_two_responses(), CPU)
    assert [call.initial_states.tolist() for call in schedule.calls] == [[0], [1, 1]]
    assert schedule.token_of_cell.tolist() == [0, 1, 2, 3, 0, 4, 5]
    assert schedule.is_token.flatten().int().tolist() == [1, 1, 1, 1, 0, 1, 1]
    assert schedule.cell_of_token.tolist() == [0, 1, 2, 3, 5, 6]
    assert schedule.final_states == [1, 2, 3]


def test_the_index_tensors_of_a_short_convolution():
    indices = convolution._WindowIndices(make_pack_of_two_responses(), history=2, device=CPU)
    assert indices.sequence.tolist() == [0, 1, 2, 3, 4, 3, 4, 5, 3, 4, 6, 7]
    assert indices.outputs.tolist() == [0, 1, 2, 5, 8, 9]
    assert indices.last_inputs.tolist() == [3, 4, 4, 5, 6, 7]


def test_a_row_sees_its_prefix_and_its_suffix_without_their_padding():
    first = make_segment(3)
    batch = DecodeBatch([first, make_segment(2), first], CPU, Backend(), max_new_tokens=2, consumed=())
    for _ in range(2):
        batch.reserve_slots()
        batch.advance()
    assert batch.visible_slots().int().tolist() == [[1, 1, 1, 1, 1], [1, 1, 0, 1, 1], [1, 1, 1, 1, 1]]


def test_the_index_tensors_between_rows_and_prefixes():
    first = make_segment(3)
    batch = DecodeBatch([first, make_segment(2), first], CPU, Backend(), max_new_tokens=1, consumed=())
    assert batch.prefix_of_row.tolist() == [0, 1, 0]
    assert batch.index_in_prefix.tolist() == [0, 0, 1]
    assert batch.rows_of_prefix.tolist() == [[0, 2], [1, 0]]


def test_prompts_with_one_row_each_need_no_prefix():
    batch = DecodeBatch([make_segment(3), make_segment(2)], CPU, Backend(), max_new_tokens=1, consumed=())
    assert batch.prefix_width == 0
    assert batch.suffix_lengths == [3, 2]
