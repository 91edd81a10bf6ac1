"""Cursors that the server keeps and runs: functions, mirrors and, in their own app, webhooks."""
