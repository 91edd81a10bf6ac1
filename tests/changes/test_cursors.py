"""A cursor names one history."""

import base64
from datetime import timedelta

import pytest
from django.db import transaction
from hypothesis import given
from hypothesis import strategies as st

from changes.errors import Refusal
from changes.log import cursors, pruning
from changes.log.cursors import Cursor
from changes.log.reading import Expiry
from changes.recovery import positions
from tests.changes.reading import read
from tests.factories import CustomerFactory, OrderFactory
from tests.shop.feeds import orders

SCOPED = f".f{'a' * 6}.k{'b' * 16}"


@given(st.integers(10**6, 2**53), st.integers(0, 10**15 - 1), st.sampled_from(["", SCOPED]))
def test_a_cursor_comes_back_whole_from_at_most_96_characters(position, tag, label):
    text = cursors.encode(cursor := Cursor("0123456789abcdef", position, tag), label)
    assert (cursors.decode(text), len(text) <= 96) == ((cursor, label), True)


def test_the_directorys_tag_follows_its_position():
    text = cursors.encode(Cursor("f" * 16, 10**15, 42))
    assert base64.urlsafe_b64decode(f"{text}==") == b"effffffffffffffff.s1" + b"0" * 28 + b"42"


def test_no_second_spelling_is_accepted():
    spelt = f"e{'f' * 16}.s{10**15}{42:015}{SCOPED[:8]}".encode()
    with pytest.raises(Refusal):
        cursors.decode(base64.urlsafe_b64encode(spelt).decode().rstrip("="))


@pytest.mark.django_db
@pytest.mark.parametrize("case", ["whole", "scoped", "at the floor", "pruned"])
def test_a_lost_cursor_gets_410_even_if_another_event_has_its_position(case, monkeypatch):
    # As when a snapshot takes the clock back too.
    monkeypatch.setattr(positions, "allot", lambda n, above, clock: range(10**15, 10**15 + n))
    monkeypatch.setattr(orders, "retention", None)
    customer = CustomerFactory()
    scope = {"customer": customer} if case == "scoped" else {}
    with transaction.atomic():
        OrderFactory(customer=customer)
        lost = read(**scope).cursor
        transaction.set_rollback(True)
    OrderFactory(customer=customer)
    good = read(**scope).cursor
    if case in ("at the floor", "pruned"):
        monkeypatch.setattr(orders, "retention", timedelta(days=1))
    assert case != "pruned" or pruning.prune_all() == 1
    assert lost.position == good.position
    assert (read(lost, **scope).expiry, read(good, **scope).expiry) == (Expiry.HISTORY, None)
