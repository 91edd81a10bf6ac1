"""Shortens the engine's times, so that a fault runs its course in a second or two."""

from changes import scheduler
from changes.backends.postgresql import transactions
from changes.log import numbering, outages, retries, rewrites
from changes.pipeline import batches, deploys, holds, timeouts
from changes.recovery import identity
from changes.subscriptions import leases
from changes.utils import sql
from changes.utils.times import SECOND

TIMES = {
    holds: {"GIVE_UP_AFTER": SECOND, "SHORTEST_DELAY": SECOND // 5},
    timeouts: {
        "SECONDS": 0.2,
        "LONG_SECONDS": 0.6,
        "STOP_SECONDS": 1.0,
        "SLOW_SECONDS": 0.1,
        "ALLOWANCE_SECONDS": 0.5,
    },
    deploys: {"GONE_AFTER": SECOND, "ROLL_OUT": 2 * SECOND},
    numbering: {"CLAIM": SECOND},
    outages: {"BETWEEN_EPOCHS": 3 * SECOND},
    rewrites: {"SILENCE": 3 * SECOND // 2},
    identity: {"LOOK_SECONDS": 0.1},
    leases: {"LEASE": SECOND, "RENEW_SECONDS": 0.3},
}
# So that one write to all the items takes several parts, and a second connection.
SIZES = {batches: {"PART": 24}, retries: {"WRITES": 8}}
# Only for a process that is to be halted. On a busy machine it could end a healthy `migrate`.
IDLENESS = {sql: {"IDLE_SECONDS": 2}, transactions: {"IDLE_SECONDS": 2}}
LONGEST_INTERVAL = 0.7


def override(constants):
    for module, values in constants.items():
        for name, value in values.items():
            assert hasattr(module, name), f"{module.__name__} has no {name}"
            setattr(module, name, value)


def shorten_times():
    override(TIMES)
    override(SIZES)
    every = scheduler.every
    scheduler.every = lambda seconds, job: every(
        min(seconds, LONGEST_INTERVAL) if seconds < 60 else seconds, job
    )
