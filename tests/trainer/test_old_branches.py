"""A branch takes classes and JSON keys from its own records, even if its parent did not say where it got its own."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from orarl.config.schema import KEYS
from orarl.errors import InputError
from orarl.trainer import trainer
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.settings import load_config
from tests.helpers import tiny
from tests.helpers.stored_runs import FIXTURES, FORMAT_2

OLD_CLASSES = ["cat", "dog"]
NEW_CLASSES = ["bird", "cat", "dog"]
NEW_DATA = "data.train_files=new.jsonl"


def write_labels(name, labels):
    rows = [{"prompt": row["prompt"], "answer": labels[index % len(labels)]} for index, row in enumerate(tiny.rows())]
    tiny.write_jsonl(Path(name), rows)


@pytest.fixture
def old_parent(tmp_path, monkeypatch):
    """Return a function that makes a released run look as if it had trained on two classes, with these fields."""
    monkeypatch.chdir(tmp_path)

    def make(fields, task="classification", labels=OLD_CLASSES, fixture=FORMAT_2):
        shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
        write_labels("rows.jsonl", labels)
        write_labels("new.jsonl", NEW_CLASSES)
        run = RunFolder(tmp_path / "run")
        if fields is not None:
            run.write_config(run.settings(KEYS) | {"data.task": task, "data.fields": fields})
        return run

    return make


def branch_config(*overrides):
    return load_config(["trainer.start_from=run", "trainer.output_dir=branch", "trainer.steps=3", *overrides])


def edit_after_the_run(run, labels):
    write_labels("rows.jsonl", labels)
    later = run.config_file.stat().st_mtime + 1
    os.utime("rows.jsonl", (later, later))


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_a_branch_trains_on_its_new_classes(fixture, old_parent):
    """Format 1 had no `data.fields`."""
    old_parent({"classes": OLD_CLASSES} if fixture == FORMAT_2 else None, fixture=fixture)
    run = trainer.train(branch_config(NEW_DATA, "data.task=classification", "data.val_files=null", "sampler=shuffle"))
    assert run.settings(["data.fields"]) == {"data.fields": {"classes": NEW_CLASSES}}
    assert run.listed_rows("dropped_rows.jsonl") == []


@pytest.mark.parametrize("metadata", [{"format": 2, "began_in_format": 1}, {"format": 3, "began_in_format": 2}])
def test_classes_are_derived_anew_if_a_later_release_has_resumed_the_parent(metadata, old_parent):
    old_parent({"classes": OLD_CLASSES}).metadata_file.write_text(json.dumps(metadata))
    assert branch_config(NEW_DATA).data.fields == {}


def test_json_keys_are_derived_anew_and_other_fields_stay(old_parent):
    old_parent({"json_fields": ["name"], "unit": "kg"}, task="json", labels=['{"name": "cat"}', '{"name": "dog"}'])
    write_labels("new.jsonl", ['{"name": "cat", "legs": 4}'])
    assert branch_config(NEW_DATA).data.fields == {"unit": "kg"}


def test_classes_that_the_parents_records_do_not_give_were_set_and_stay(old_parent):
    old_parent({"classes": ["cat", "dog", "fish"]})
    assert branch_config(NEW_DATA).data.fields == {"classes": ["cat", "dog", "fish"]}


def test_classes_out_of_order_were_set_and_stay(old_parent):
    old_parent({"classes": ["dog", "cat"]})
    os.remove("rows.jsonl")
    assert branch_config(NEW_DATA).data.fields == {"classes": ["dog", "cat"]}


def test_the_parents_records_are_not_needed_if_the_branch_has_the_same_classes(old_parent):
    old_parent({"classes": NEW_CLASSES})
    os.remove("rows.jsonl")
    assert branch_config(NEW_DATA).data.fields == {"classes": NEW_CLASSES}


def test_a_branch_is_refused_if_the_parents_file_has_gained_a_class(old_parent):
    edit_after_the_run(old_parent({"classes": OLD_CLASSES}), NEW_CLASSES)
    with pytest.raises(InputError, match=r"data\.fields\.classes=.*bird"):
        branch_config()


def test_a_branch_is_refused_if_the_parents_file_is_gone_until_the_classes_are_set(old_parent):
    old_parent({"classes": OLD_CLASSES})
    os.remove("rows.jsonl")
    with pytest.raises(InputError, match=r"data\.fields\.classes=.*bird") as refusal:
        branch_config(NEW_DATA)
    (advice,) = shlex.split(re.search(r"'data\.fields\.classes=.*'", str(refusal.value))[0])
    assert branch_config(NEW_DATA, f"++{advice}").data.fields == {"classes": NEW_CLASSES}


def test_a_task_that_only_the_parent_names_is_not_loaded_to_tell(old_parent, tmp_path):
    (tmp_path / "theirs.py").write_text("open('ran', 'w').close()\n")
    old_parent({"classes": OLD_CLASSES}, task=f"{tmp_path}/theirs.py:Task")
    with pytest.raises(InputError, match=r"data\.fields\.classes="):
        branch_config(NEW_DATA, "data.task=classification")
    assert not (tmp_path / "ran").exists()
