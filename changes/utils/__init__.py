"""Helpers that know nothing of feeds.

`notes` and `feedsite` may import them, except for `primary`, `rarely`, `rows` and `statements`.
"""
