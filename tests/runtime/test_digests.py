"""Stored runs hold digests, so their values are pinned here."""

from orarl.runtime.digests import digest, file_digest, files_digest, text_digest


def test_the_digest_of_a_text_is_the_start_of_its_sha256():
    assert text_digest("abc") == "ba7816bf8f01cfea"
    assert text_digest(b"abc", length=8) == "ba7816bf"


def test_the_digest_of_a_value_is_that_of_its_json_with_sorted_keys():
    assert digest({"b": [1, None], "a": "x"}) == text_digest('{"a": "x", "b": [1, null]}')


def test_the_digest_of_a_file_is_its_128_bit_xxh3(tmp_path):
    (tmp_path / "empty").touch()
    assert file_digest(tmp_path / "empty") == "99aa06d3014798d86001c324468d497f"


def test_files_count_by_content_and_order_and_missing_ones_do_not(tmp_path):
    first = tmp_path / "first"
    second = tmp_path / "second"
    first.write_text("1")
    second.write_text("2")
    assert files_digest([first, tmp_path / "missing", second]) == digest([file_digest(first), file_digest(second)])
    assert files_digest([first, second]) != files_digest([second, first])
