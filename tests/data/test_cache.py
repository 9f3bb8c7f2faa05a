import os
import time

import pytest

import toolkit as tk
from tests.support.processes import launch, outcomes
from toolkit.data import cache
from toolkit.data.cache import cache_root, cached, content_key


def fill(folder):
    (folder / "data").write_text("whole")


def build_at_once(root):
    (root / f"ready-{os.environ['RANK']}").touch()

    def build(folder):
        (folder / "data").write_text("half")
        while len(list(root.glob("ready-*"))) < 2:
            time.sleep(0.01)
        time.sleep(0.2)  # for the other process to find the half-made folder, if it can
        fill(folder)
        builds.append(folder)

    builds = []
    return (cached(root, "kind", "key", build) / "data").read_text(), len(builds)


def test_two_processes_at_once_build_once_and_neither_sees_a_part(tmp_path):
    assert sorted(launch(2, build_at_once, tmp_path)) == [("whole", 0), ("whole", 1)]


def die_while_building(root):
    def build(folder):
        (folder / "stale").touch()
        os._exit(9)

    cached(root, "kind", "key", build)


def test_a_killed_build_leaves_no_lock_and_no_files_in_the_next(tmp_path):
    assert outcomes(1, die_while_building, tmp_path)[0].message == "9"
    folder = cached(tmp_path, "kind", "key", fill)
    assert (folder / "data").read_text() == "whole"
    assert not (folder / "stale").exists()


def test_a_failed_build_leaves_no_folder(tmp_path):
    def build(folder):
        fill(folder)
        raise OSError(28, "No space left on device")

    with pytest.raises(tk.ToolkitError, match=r"No space left.*--cache-dir"):
        cached(tmp_path, "kind", "key", build)
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    "damage", [os.remove, lambda path: path.write_text("wh"), lambda path: path.write_text("holes")]
)
def test_a_damaged_folder_is_made_again(tmp_path, damage):
    damage(cached(tmp_path, "kind", "key", fill) / "data")
    assert (cached(tmp_path, "kind", "key", fill) / "data").read_text() == "whole"


def test_a_cut_large_file_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "LARGE_FILE_BYTES", 1)
    (cached(tmp_path, "kind", "key", fill) / "data").write_text("wh")
    assert (cached(tmp_path, "kind", "key", fill) / "data").read_text() == "whole"


def test_a_cache_that_cannot_be_written_names_the_flag(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(tk.ToolkitError, match="--cache-dir"):
        cached(tmp_path / "file" / "cache", "kind", "key", fill)


def test_a_large_file_is_read_once_but_an_edit_that_keeps_size_and_date_is_seen(tmp_path, monkeypatch):
    reads, read = [], cache.file_fingerprint
    monkeypatch.setattr(cache, "LARGE_FILE_BYTES", 1)
    monkeypatch.setattr(cache, "file_fingerprint", lambda path: reads.append(path) or read(path))
    path = tmp_path / "a.txt"
    path.write_text("one")
    before = path.stat()
    key = content_key(tmp_path, path)
    assert (content_key(tmp_path, path), len(reads)) == (key, 1)
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the file system's clock may tick slowly
        path.write_text("two")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert content_key(tmp_path, path) != key


def test_the_cache_lies_under_hf_home_unless_one_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    assert cache_root(None) == tmp_path / "toolkit"
    assert cache_root(str(tmp_path / "mine")) == tmp_path / "mine"
