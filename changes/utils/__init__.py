"""Helpers that know nothing of feeds.

`notes` and `feedsite` may import them, except for `log_throttle`, `primary` and `rows`.
"""
