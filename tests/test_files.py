import codecs
import errno
import os

import pytest

from shardplan.errors import InputError
from shardplan.files import decode_text, read_prose, read_text, write_atomically

TEXT = '# 5 \u00b5s\nname = "caf\u00e9"\n'


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_reads_text_however_it_was_saved(tmp_path, encoding, mark, line_end):
    path = tmp_path / "a.toml"
    path.write_bytes((mark + TEXT.replace("\n", line_end)).encode(encoding))
    assert read_text(path, "config", 1000) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"PK\x03\x04\x00\x00\x08\x00abcdefgh", "binary file"),
        (bytes(64), "binary file"),
        (b"a = 1\nb = 'caf\xe9'\n", "line 2: not valid UTF-8"),
        (codecs.BOM_UTF16_LE + b"a\x00b", "not valid UTF-16"),
        (b"a = 1\r\n<<<<<<< HEAD\r\nb = 1\r\n=======\r\n", "line 2: a merge-conflict marker"),
        (b"a = 1\nb = 1\n=======\nb = 2\n", "line 3: a merge-conflict marker"),
    ],
)
def test_refuses_what_is_not_clean_text(data, message):
    with pytest.raises(InputError, match=f"^main:a.toml.*{message}"):
        decode_text(data, "main:a.toml")


def test_a_ruled_line_is_not_a_conflict_marker():
    assert decode_text(b"# =======\n==========\n", "a") == "# =======\n==========\n"


def test_text_to_train_on_may_hold_any_line(tmp_path):
    path = tmp_path / "book.txt"
    path.write_bytes(b"Chapter\r\n=======\r\n<<<<<<< HEAD\r\n")
    assert read_prose(path, 100) == "Chapter\n=======\n<<<<<<< HEAD\n"


def test_names_a_path_that_cannot_be_read(tmp_path):
    path = tmp_path / "a.toml"
    with pytest.raises(InputError, match="no such config file"):
        read_text(path, "config", 10)
    with pytest.raises(InputError, match="is a folder"):
        read_text(tmp_path, "config", 10)
    path.write_text("x" * 10)
    with pytest.raises(InputError, match="cannot read the config file: not a directory"):
        read_text(path / "inner", "config", 10)
    assert read_text(path, "config", 10) == "x" * 10
    with pytest.raises(InputError, match=r"too large.*9 bytes"):
        read_text(path, "config", 9)


def test_writing_makes_folders(tmp_path):
    path = tmp_path / "new" / "deeper" / "plan.json"
    write_atomically(path, TEXT)
    assert path.read_bytes() == TEXT.encode()
    assert list(path.parent.iterdir()) == [path]


def test_rewriting_keeps_links_and_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_text("old")
    target.chmod(0o640)
    link.symlink_to(target)
    write_atomically(link, "new")
    assert link.is_symlink()
    assert target.read_text() == "new"
    assert target.stat().st_mode & 0o777 == 0o640


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "plan.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(InputError, match="cannot write the file: no space left"):
        write_atomically(path, "new")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_names_a_path_that_cannot_be_written(tmp_path):
    with pytest.raises(InputError, match="is a folder"):
        write_atomically(tmp_path, "text")
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="not a directory"):
        write_atomically(tmp_path / "file" / "plan.json", "text")
