"""The typed files of a run folder."""

import pytest

from orarl.errors import InputError
from orarl.trainer.run.changes import CHANGE_WORDING, PART_WORDING, Change, ChangeKind, Part
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.layout import FORMAT, Length, Parent, PinnedDefault, RunMetadata
from tests.helpers.stored_runs import recorded


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path)


def test_metadata_comes_back_equal(run):
    metadata = RunMetadata(
        pinned_defaults={"data.fields": PinnedDefault(asked={}, used={"classes": ["a", "b"]})},
        length=Length(supervised_steps=2, records=12),
        parent=Parent(run="/first", step=3, changes=["a change"], rescored=True),
    )
    run.write_metadata(metadata)
    assert run.metadata == metadata


def test_an_update_leaves_the_other_fields(run):
    run.update_metadata(steps=5)
    run.update_metadata(base="/model")
    assert run.metadata == RunMetadata(steps=5, base="/model")


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": 3, "parent": 7}', '{"format": 99}'])
def test_metadata_that_is_damaged_or_from_a_later_release_is_refused(text, run):
    run.metadata_file.write_text(text)
    with pytest.raises(InputError, match=str(run.path)):
        run.check_format()


def test_a_bare_format_mends_damaged_metadata(run):
    run.metadata_file.write_text(f'{{"format": {FORMAT}}}')
    run.check_format()


def test_a_repeated_start_records_a_change_once(run):
    for _ in range(2):
        run.record_changes(3, [Change.of(ChangeKind.PART_CHANGED, Part.POOL)])
    assert recorded(run) == [(3, ChangeKind.PART_CHANGED, Part.POOL)]


def test_every_part_and_kind_of_change_has_a_wording():
    assert set(PART_WORDING) == set(Part)
    assert set(CHANGE_WORDING) == set(ChangeKind)
