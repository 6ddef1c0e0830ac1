"""Writing a report changes a file's content and nothing else, and only ever replaces a report."""

import contextlib
import errno
import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import pytest

import stepwatch as sw
from stepwatch._core.saving import check_replaceable
from stepwatch._core.writing import write_whole

resource = pytest.importorskip("resource", reason="needs POSIX files")

TESTS = Path(__file__).parents[1]
RUN = TESTS / "release_2/run.json"
PAGE = '<!doctype html>\n<html lang="en">\n<head>\n<title>stepwatch: train.py</title>\n</head>'
NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture
def path():
    """An existing file, in a folder that any user can reach, which tmp_path is not."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        path = Path(folder, "report.json")
        path.write_text("old")
        yield path


@contextlib.contextmanager
def without_privileges():
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


@contextlib.contextmanager
def room_for(size):
    """Writing past this size fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o755])
def test_the_mode_is_kept_and_the_time_is_new(path, mode):
    path.chmod(mode)
    os.utime(path, (0, 0))
    write_whole(path, "new")
    assert (path.read_text(), mode_of(path)) == ("new", mode)
    assert path.stat().st_mtime > 0
    assert list(path.parent.iterdir()) == [path]


def test_a_new_file_has_the_usual_mode_and_may_have_the_longest_name(path):
    new = path.with_name("n" * 255)
    write_whole(new, "new")
    assert (new.read_text(), mode_of(new)) == ("new", mode_of(path))


def test_a_private_files_draft_is_private_from_the_start(path, monkeypatch):
    modes, real_open = [], os.open

    def noting_open(*arguments, **options):
        descriptor = real_open(*arguments, **options)
        modes.append(stat.S_IMODE(os.fstat(descriptor).st_mode))
        return descriptor

    path.chmod(0o600)
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", noting_open)
        write_whole(path, "new")
    assert modes == [0o600]


@needs_root
def test_the_owner_and_group_are_kept(path):
    os.chown(path, 1234, 5678)
    path.chmod(0o666)
    write_whole(path, "by root")
    assert (path.read_text(), path.stat().st_uid, path.stat().st_gid) == ("by root", 1234, 5678)
    with without_privileges():
        write_whole(path, "by another")
    assert (path.read_text(), path.stat().st_uid, path.stat().st_gid) == ("by another", 1234, 5678)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["report.json", "missing.json"])
def test_a_link_is_followed(path, name):
    link = path.with_name("link.json")
    link.symlink_to(name)
    write_whole(link, "new")
    assert (link.readlink(), path.with_name(name).read_text()) == (Path(name), "new")


def test_a_link_to_itself_is_left_alone(path):
    link = path.with_name("link.json")
    link.symlink_to(link.name)
    with pytest.raises(OSError, match=r"link\.json is a link that leads in a circle"):
        write_whole(link, "new")
    assert link.is_symlink()


@pytest.mark.parametrize("text", ["n", "new and longer"])
def test_a_hard_link_has_the_new_content_too(path, text):
    other = path.with_name("other.json")
    other.hardlink_to(path)
    write_whole(path, text)
    assert (other.read_text(), other.samefile(path)) == (text, True)


def test_a_pipe_is_written_into(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        check_replaceable(pipe, "json")
        write_whole(pipe, "new")
        assert (reader.read(), pipe.is_fifo()) == (b"new", True)


def test_the_file_that_output_is_redirected_to_is_added_to_in_order(path):
    code = (
        "import sys, pathlib; from stepwatch._core import saving, writing;"
        "log = pathlib.Path(sys.argv[1]);"
        "print(' before'); saving.check_replaceable(log, 'json');"
        "writing.write_whole(log, 'report'); print(' after')"
    )
    with path.open("a") as log:
        subprocess.run([sys.executable, "-c", code, path], stdout=log, check=True)
    assert path.read_text() == "old before\nreport after\n"


def test_a_file_that_is_named_by_its_descriptor_is_added_to(path):
    with path.open("a") as log:
        write_whole(Path(f"/dev/fd/{log.fileno()}"), " new")
    assert path.read_text() == "old new"


def test_a_read_only_file_is_not_replaced(path):
    path.chmod(0o444)
    with pytest.raises(PermissionError, match=r"report\.json is read-only\. Make it writable"):
        write_whole(path, "new")
    assert path.read_text() == "old"


def test_in_a_read_only_folder_only_an_existing_file_can_be_written(path):
    path.chmod(0o666)
    path.parent.chmod(0o555)
    with without_privileges():
        write_whole(path, "new")
        with pytest.raises(PermissionError, match=r"other\.json.*folder is read-only"):
            write_whole(path.with_name("other.json"), "new")
    assert path.read_text() == "new"


@pytest.mark.parametrize("hard_linked", [False, True])
def test_a_write_that_fails_leaves_the_old_file(path, hard_linked):
    if hard_linked:
        path.with_name("other.json").hardlink_to(path)
    before = set(path.parent.iterdir())
    with pytest.raises(OSError, match=os.strerror(errno.EFBIG)), room_for(100):
        write_whole(path, "x" * 1000)
    assert (path.read_text(), set(path.parent.iterdir())) == ("old", before)


def test_a_reader_of_the_old_file_still_gets_all_of_it(path):
    with path.open() as reader:
        write_whole(path, "new")
        assert reader.read() == "old"


def test_a_file_name_that_is_not_utf_8_is_spelt_out(path):
    write_whole(path, "caf\udce9.py")
    assert path.read_text() == r"caf\udce9.py"


@pytest.mark.parametrize(
    "content",
    [
        b"import torch\n",
        b"\n",
        b"PK\x03\x04\xff\xfe\x80",
        b'{"lr": 0.1}',
        b'{"format": 1, "kind": "Dataset"}',
        b'{"results": [{"format": 1, "kind": "Run"}]}',
        (TESTS / "release_1/result-0.json").read_bytes(),
        PAGE.encode(),
    ],
    ids=["script", "blank", "checkpoint", "config", "alike", "collection", "a sweep's", "page"],
)
def test_saving_never_replaces_a_file_that_is_no_result(path, content):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"report\.json exists and is not.*Choose another name"):
        sw.load(RUN).save(path)
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    "earlier", ["release_1/trace.json", "release_2/diagnosis.json", "release_2/run.json"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saving_replaces_a_result_of_any_release(path, earlier, encoding):
    path.write_text((TESTS / earlier).read_text("utf-8"), encoding, newline="\r\n")
    sw.load(RUN).save(path)
    assert json.loads(path.read_text("utf-8"))["steps"] == 150


def test_saving_fills_an_empty_file(path):
    path.write_text("")
    sw.load(RUN).save(path)
    assert sw.load(path).steps == 150


def test_a_page_replaces_only_a_page(path):
    page = path.with_name("run.html")
    sw.load(RUN).save_html(page)
    check_replaceable(page, "html")
    for text in (RUN.read_text(), f"PAGE = {PAGE!r}", f"<title>My notes</title><pre>{PAGE}</pre>"):
        page.write_text(text)
        with pytest.raises(ValueError, match=r"run\.html exists and is not one of .* HTML reports"):
            check_replaceable(page, "html")


def test_a_link_is_judged_by_what_it_leads_to(path):
    link = path.with_name("link.json")
    link.symlink_to(path)
    with pytest.raises(ValueError, match=r"link\.json exists"):
        check_replaceable(link, "json")
    shutil.copyfile(RUN, path)
    check_replaceable(link, "json")


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"is a folder\. Name a file"):
        check_replaceable(tmp_path, "html")


def test_little_of_a_huge_file_is_read(path):
    os.truncate(path, 2**28)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="not replaced"):
            check_replaceable(path, "json")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**20
