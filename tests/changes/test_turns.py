import threading
from concurrent.futures import ThreadPoolExecutor

from changes.utils.turns import Turns
from tests.support.waiting import eventually


def test_threads_that_arrive_during_a_run_share_the_next():
    turns, runs, release = Turns(), [], threading.Event()

    def job():
        runs.append(release.is_set())
        release.wait(30)

    with ThreadPoolExecutor(4) as pool:
        pool.submit(turns.run, job, 30)
        eventually(lambda: runs)
        for _ in range(3):
            pool.submit(turns.run, job, 30)
        eventually(lambda: len(turns.changed._waiters) == 3)
        release.set()
    assert runs == [False, True]
