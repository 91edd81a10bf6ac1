"""What the database records of each write: triggers, the outbox, row images and commit order."""
