import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from notes.utils.coalescing import Coalescer
from tests.support.waiting import eventually


def test_threads_that_arrive_during_a_run_share_the_next_and_get_their_own_results():
    runs, release = [], threading.Event()

    def job(items):
        runs.append(sorted(items))
        release.wait(30)
        return [-item if item < 3 else ValueError(item) for item in items]

    group = Coalescer(job)
    with ThreadPoolExecutor(4) as pool:
        results = [pool.submit(group.run, 0)]
        eventually(lambda: runs)
        with pytest.raises(TimeoutError):
            group.run(9, timeout=0)
        results += [pool.submit(group.run, item) for item in (1, 2, 3)]
        eventually(lambda: len(group.queue) == 3)
        release.set()
    assert runs == [[0], [1, 2, 3]]
    assert [result.result() for result in results[:3]] == [0, -1, -2]
    assert isinstance(results[3].exception(), ValueError)


def test_a_run_waits_for_as_many_items_as_were_there_last_time():
    runs, release = [], threading.Event()

    def job(items):
        runs.append(sorted(items))
        release.wait(30)
        return items

    group = Coalescer(job, delay=60)
    with ThreadPoolExecutor(3) as pool:
        first = pool.submit(group.run, 0)
        eventually(lambda: runs, 30)
        pool.submit(group.run, 1)
        eventually(lambda: group.queue)
        release.set()
        first.result()
        eventually(lambda: group.running)
        assert pool.submit(group.run, 2).result(30) == 2
    assert runs == [[0], [1, 2]]
