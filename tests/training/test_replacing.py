"""A save is whole or not at all, on any system."""

import sys
import time
from unittest import mock

import pytest

from dlplugins.training.replacing import replace_file, replace_file_by


@pytest.fixture
def path(tmp_path):
    replace_file(tmp_path / "m", b"old")
    yield tmp_path / "m"
    assert [each.name for each in tmp_path.iterdir()] == ["m"]


def test_bytes_are_written_as_they_are(path):
    replace_file(path, b"\n\r\n\x1a")
    assert path.read_bytes() == b"\n\r\n\x1a"


def test_a_write_that_fails_leaves_the_old_file(path):
    def write(file):
        file.write(b"half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        replace_file_by(path, write)
    assert path.read_bytes() == b"old"


def test_a_file_that_is_briefly_open_is_replaced(path):
    with path.open("rb") as reader, mock.patch.object(time, "sleep", lambda _: reader.close()):
        replace_file(path, b"new")
    assert path.read_bytes() == b"new"


@pytest.mark.skipif(sys.platform != "win32", reason="Other systems replace it.")
def test_a_file_that_stays_open_is_left_whole(path):
    with path.open("rb"), mock.patch.object(time, "sleep"), pytest.raises(PermissionError):
        replace_file(path, b"new")
    assert path.read_bytes() == b"old"
