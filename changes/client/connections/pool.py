"""Lends connections in turn, so that work which may hang never holds them all."""

import os
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from changes.client.connections.silence import Connect, Probe, Watch

# How long a caller waits for its turn, and how long an unused connection stays open.
WAIT_SECONDS, IDLE_SECONDS = 300.0, 60.0
# libpq's PQTRANS_IDLE.
NO_TRANSACTION = 0


class Lane(Enum):
    """What a connection is wanted for."""

    # Goes before all others, as the renewal of a lease must.
    URGENT = auto()
    USUAL = auto()
    # Retries of slow records, and repairs. They get up to a quarter of the connections.
    SLOW = auto()
    # Subscribed functions. They get up to half.
    FUNCTION = auto()
    # Work that can do without. It does not wait.
    SPARE = auto()


DIVISORS = {Lane.SLOW: 4, Lane.FUNCTION: 2}


@dataclass(eq=False)
class Turn:
    owner: object
    lane: Lane
    has_come: threading.Event = field(default_factory=threading.Event)
    # None until there is a connection.
    watch: Watch | None = None


class Pool:
    """One of its `size()` connections is kept for the `Probe`. An owner has one at a time."""

    def __init__(self, size: Callable[[], int]) -> None:
        self.size = size
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.lock, self.probe = threading.Lock(), Probe()
        self.waiting: list[Turn] = []
        self.lent: dict[object, Turn] = {}
        # Each with the time when it came back, the newest last.
        self.idle: list[tuple[Watch, float]] = []

    def take(self, owner: object, connect: Connect, lane: Lane = Lane.USUAL) -> Any:
        """An idle connection, or a new one. Raises TimeoutError if the turn does not come."""
        turn = self._wait_for(Turn(owner, lane))
        try:
            if not turn.watch:
                # Behind a pooler, the probe knows the connection by this name.
                name = {"fallback_application_name": f"feedsite {secrets.token_hex(4)}"}
                turn.watch = Watch(connect(name), self.probe, self.close_idle)
        except BaseException:
            self.give_back(owner)
            raise
        turn.watch.connect = connect
        return turn.watch.driver

    def give_back(self, owner: object) -> None:
        """End the owner's turn, if it has one. Its connection is kept if it is fit for another."""
        with self.lock:
            if (turn := self.lent.pop(owner, None)) and turn.watch:
                driver = turn.watch.driver
                if driver.closed or driver.info.transaction_status != NO_TRANSACTION:
                    driver.close()
                else:
                    self.idle.append((turn.watch, time.monotonic()))
            self._serve()

    def revoke(self, owner: object) -> None:
        """Cut the connection of an owner that hangs, from another thread, and end its turn."""
        with self.lock:
            if (turn := self.lent.get(owner)) and turn.watch:
                del self.lent[owner]
                # Closing the driver could crash the owner's thread in mid-query.
                with suppress(OSError, turn.watch.driver.Error):
                    copy = os.dup(turn.watch.driver.fileno())
                    with socket.socket(fileno=copy) as line:
                        line.shutdown(socket.SHUT_RDWR)
                self._serve()

    def close_idle(self) -> None:
        with self.lock:
            while self.idle:
                self.idle.pop()[0].driver.close()

    def _wait_for(self, turn: Turn) -> Turn:
        with self.lock:
            self.waiting.insert(0 if turn.lane is Lane.URGENT else len(self.waiting), turn)
            self._serve()
        try:
            turn.has_come.wait(0 if turn.lane is Lane.SPARE else WAIT_SECONDS)
        finally:
            with self.lock:
                if not turn.has_come.is_set():
                    self.waiting.remove(turn)
        if not turn.has_come.is_set():
            raise TimeoutError(f"All {self.size()} connections stay in use.")
        return turn

    def _serve(self) -> None:
        """Give turns to those who wait, in order, as far as the limits allow."""
        most = self.size() - 1
        for turn in list(self.waiting):
            if len(self.lent) >= most:
                break
            if divisor := DIVISORS.get(turn.lane):
                hanging = [it.lane for it in self.lent.values() if it.lane in DIVISORS]
                # Leave one connection for the renewals of leases.
                if hanging.count(turn.lane) >= max(most // divisor, 1) or len(hanging) >= most - 1:
                    continue
            self.waiting.remove(turn)
            self.lent[turn.owner], turn.watch = turn, self._newest_idle()
            turn.has_come.set()

    def _newest_idle(self) -> Watch | None:
        while self.idle and self.idle[0][1] < time.monotonic() - IDLE_SECONDS:
            self.idle.pop(0)[0].driver.close()
        while self.idle:
            watch, _ = self.idle.pop()
            # An idle connection has something to read if the server has hung up.
            (poller := select.poll()).register(watch.driver.fileno(), select.POLLIN)
            if not poller.poll(0):
                return watch
            watch.driver.close()
        return None
