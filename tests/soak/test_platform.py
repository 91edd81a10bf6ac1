from tests.soak.platform.run import soak
from tests.support.api import postgres_only


@postgres_only
def test_subscriptions_on_a_platform_come_level_after_each_fault_once():
    problems, summary = soak("postgresql", seed=1)
    assert problems == [], summary
