import os
import stat
import subprocess
import sys

import pytest
from pydantic import BaseModel

from bed_envs import BedError
from bed_envs.support.files import guard_text, read_bytes, read_document, to_json, unguard_text, write_atomically


def test_a_write_keeps_the_link_and_the_mode_and_knows_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_atomically("~/shared/file", "old")
    (tmp_path / "shared/file").chmod(0o660)
    (tmp_path / "link").symlink_to("shared/file")
    write_atomically("~/link", "new")
    assert (tmp_path / "link").is_symlink() and read_bytes("~/shared/file") == b"new"
    assert stat.S_IMODE((tmp_path / "shared/file").stat().st_mode) == 0o660


def test_a_faulty_document_is_named_with_its_entry(tmp_path):
    class Counts(BaseModel):
        counts: list[int]

    write_atomically(path := tmp_path / "counts.json", to_json("counts", 1, {"counts": [1, 2]}))
    assert read_document(path, "counts", 1, Counts).counts == [1, 2]
    write_atomically(path, to_json("counts", 1, {"counts": [1, "two"]}))
    with pytest.raises(BedError, match=r"counts.json is not valid \(counts.1: "):
        read_document(path, "counts", 1, Counts)


@pytest.mark.parametrize("text", ["=1+1", "+M", "-OMe", "@home", "'quoted", "'=", "plain", ""])
def test_guarded_text_is_no_formula_and_comes_back(text):
    assert not guard_text(text).startswith(tuple("=+-@")) and unguard_text(guard_text(text)) == text


@pytest.mark.skipif(os.name != "posix", reason="it stands in for flock")
def test_without_flock_a_live_run_keeps_its_folder_and_a_dead_one_loses_it(tmp_path):
    code = (
        "import errno, fcntl, socket, sys\n"
        "def flock(*_): raise OSError(errno.ENOSYS, 'Function not implemented')\n"
        "fcntl.flock, socket.gethostname = flock, lambda: sys.argv[2]\n"
        "from bed_envs.support.files import claim\n"
        "with claim(sys.argv[1]): print('mine', flush=True); sys.stdin.read()"
    )

    def start(folder, node):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen([sys.executable, "-c", code, tmp_path / folder, node], text=True, **pipes)

    with start("live", "first") as live, start("dead", "first") as dead:
        assert live.stdout.readline() == dead.stdout.readline() == "mine\n"
        dead.kill()
        with start("live", "second") as refused, start("dead", "second") as resumed:
            assert resumed.communicate()[0] == "mine\n"
            assert "Another run is writing" in refused.communicate()[1]
