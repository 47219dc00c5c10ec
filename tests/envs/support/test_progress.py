"""A long wait says what it is for, and a short one says nothing."""

import threading

import pytest

from bed_envs.support import progress


def test_slow_work_says_so_once_on_stderr(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SLOW_AFTER", 0.0)
    before = set(threading.enumerate())
    with progress.saying_if_slow("Planning..."):
        for timer in set(threading.enumerate()) - before:
            timer.join()
    assert capsys.readouterr() == ("", "Planning...\n")


def test_work_that_ends_or_fails_in_time_says_nothing_and_leaves_no_thread(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SLOW_AFTER", 3600.0)
    before = set(threading.enumerate())
    with pytest.raises(KeyError), progress.saying_if_slow("Planning..."):
        raise KeyError
    assert capsys.readouterr() == ("", "") and set(threading.enumerate()) <= before
