"""Nobody else can plant a pickle where diskcache would load it."""

import os
import stat

import pytest

from orarl.runtime.cache import cache_folder, private_folder
from orarl.trainer.run import file_digests


def test_a_folder_that_others_could_write_to_becomes_private(tmp_path):
    tmp_path.chmod(0o777)
    assert stat.S_IMODE(private_folder(tmp_path).stat().st_mode) == 0o700


def test_a_link_is_refused(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    with pytest.raises(PermissionError):
        private_folder(tmp_path / "link")


def test_another_users_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(PermissionError):
        private_folder(tmp_path)


def test_the_digests_of_media_are_cached_in_a_private_folder(monkeypatch):
    monkeypatch.setattr(file_digests, "MIN_CACHED_BYTES", 0)
    file_digests.cached_file_digests([__file__])
    (folder,) = cache_folder().glob("digests-*")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
