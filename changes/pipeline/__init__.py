"""Turns outbox rows into events. `batches` runs the first three stages.

1. Load each write's record: `from_images`, or `from_tables` where an image is not enough.
2. Describe it with the project's function: `describing`.
3. Compare that with the record's latest description: `comparing`.
4. Append the events, and keep the new descriptions: `appending`.

For an `in_transaction` source, `signals` does the second stage early. `supervising` keeps a
function from hanging a batch, `holds` sets aside what fails, and `deploys` says whose code runs.
"""
