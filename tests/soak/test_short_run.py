from tests.soak.run import soak
from tests.support.environment import POSTGRES_URL


def test_nothing_is_lost_skipped_or_leaked_under_each_fault_once():
    problems, summary = soak("pgbouncer" if POSTGRES_URL else "sqlite", seed=1)
    assert problems == [], summary
