"""Export and import: notes, reports and withdrawals as JSON Lines."""
