"""The book's tools change a file's content, and leave the rest of it alone."""

import os
import stat

import pytest

from book._tools.checkout import BookError, write_atomically


def test_a_link_is_followed_and_the_mode_is_kept(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch()
    target.chmod(0o640)
    link.symlink_to(target)
    write_atomically(link, b"new")
    assert (link.is_symlink(), target.read_bytes()) == (True, b"new")
    assert stat.S_IMODE(target.stat().st_mode) == 0o640


def test_a_pipe_is_written_into(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, b"new")
        assert (reader.read(), pipe.is_fifo()) == (b"new", True)


def test_a_read_only_file_is_not_replaced(tmp_path):
    path = tmp_path / "record.json"
    path.touch(0o444)
    with pytest.raises(BookError, match=r"record\.json is read-only"):
        write_atomically(path, b"new")
    assert path.read_bytes() == b""
