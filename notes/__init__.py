"""A board of immutable notes, with reports and withdrawals, and the feed behind /changes."""
