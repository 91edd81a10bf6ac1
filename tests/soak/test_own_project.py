from tests.soak.own.run import soak
from tests.support.environment import POSTGRES_URL


def test_readers_of_an_own_project_come_level_after_each_fault_once():
    problems, summary = soak("postgresql" if POSTGRES_URL else "sqlite", seed=1)
    assert problems == [], summary
