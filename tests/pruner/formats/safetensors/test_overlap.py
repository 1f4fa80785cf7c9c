import errno
import os
import time
from threading import Barrier, Event

import pytest

from pruner.formats.safetensors.overlap import flushing, run_overlapped


def test_small_jobs_run_together():
    meeting, arrivals = Barrier(2, timeout=60), []
    run_overlapped([(5, lambda: arrivals.append(meeting.wait()))] * 2, budget=10)
    assert sorted(arrivals) == [0, 1]


def test_running_jobs_never_exceed_the_budget():
    running, totals = [], []

    def job(size):
        def work():
            running.append(size)
            time.sleep(0.002)
            totals.append(sum(running.copy()))
            running.remove(size)

        return size, work

    sizes = [1, 10, 5, 5, 6, 0, 4, 10, 10, 3, 8, 2] * 3
    run_overlapped(map(job, sizes), budget=10)
    assert (len(totals), max(totals)) == (len(sizes), 10)


@pytest.mark.parametrize("size", [1, 10])
def test_a_failed_job_is_raised(size):
    with pytest.raises(ZeroDivisionError):
        run_overlapped([(1, list), (size, lambda: 1 / 0), (1, list)], budget=10)


def test_a_failed_flush_is_raised(tmp_path, monkeypatch):
    tried = Event()

    def fail(_):
        tried.set()
        raise OSError(errno.EIO, "lost")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="lost"), flushing(tmp_path / "file"):
        tried.wait(60)
