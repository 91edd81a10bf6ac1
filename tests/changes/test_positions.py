from changes.recovery import positions
from changes.utils.log_throttle import once_a_minute
from changes.utils.times import SECOND

NOW = 1_800_000_000 * SECOND


def test_a_batch_starts_at_the_clock():
    assert positions.allot(3, above=NOW - SECOND, clock=NOW) == range(NOW + 1, NOW + 4)


def test_a_head_ahead_of_the_clock_steps_at_random_and_warns(caplog, monkeypatch):
    monkeypatch.setattr(positions, "_warn", once_a_minute(positions._warn.__wrapped__))
    head = NOW + 3600 * SECOND
    firsts = {positions.allot(1, above=head, clock=NOW)[0] for _ in range(200)}
    assert len(firsts) > 100
    assert min(firsts) > head
    assert "ahead of the database's clock" in caplog.text


def test_a_clock_near_two_to_the_53_is_ignored():
    assert NOW < positions.allot(1, above=NOW, clock=2**53 - 5)[0] < NOW + SECOND


def test_only_a_position_ahead_of_the_clock_needs_a_margin():
    assert positions.clear_of(NOW - 1, NOW) == NOW - 1
    assert positions.clear_of(NOW + 60 * SECOND, NOW) >= NOW + 70 * SECOND
