"""Works out the events for outbox rows. It takes no lock and stores nothing: `changes.log` does.

`batches` runs three stages for each write, and gives a `Draft`:

1. Load its record: `from_images`, or `from_tables` where an image is not enough.
2. Describe it with the project's function: `questions` and `answers`.
3. Decide its events from those answers and the record's latest description: `decisions`.

For an `in_transaction` source, `signals` does the second stage early. `timeouts` keeps a function
from hanging a batch, `holds` sets aside what fails, and `deploys` says whose code may run.
"""
