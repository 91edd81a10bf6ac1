from changes.backends.base import Backend
from changes.backends.sqlite import (
    catalog,
    connections,
    dialect,
    images,
    load_state,
    log,
    outbox,
    transactions,
    triggers,
)

BACKEND = Backend(
    catalog, connections, dialect, images, load_state, log, outbox, transactions, triggers
)
