"""Keeps the garbage collector's pauses short in a worker, and its garbage small."""

import gc

from django.http import HttpResponseBase

# Python's default.
THRESHOLD = 700
# Waking a waiter makes a few objects that are no garbage, and would only set collections off.
PER_WAITER = 5
# The collector counts objects, but a few of them can hold megabytes.
MOST_UNCOLLECTED = 16 * 1024 * 1024

_uncollected = 0


def freeze() -> None:
    """What is loaded by now lives for ever, so collections need not visit it."""
    gc.collect()
    gc.freeze()
    allow_for(0)


def allow_for(waiters: int) -> None:
    gc.set_threshold(THRESHOLD + PER_WAITER * waiters)


def dispose_of(response: HttpResponseBase, size: int) -> None:
    """`size` is that of the request's body and of the answer's."""
    global _uncollected
    if context := getattr(response, "renderer_context", None):
        # DRF's view, request and response refer to each other, and would await a collection.
        for part in (response, context["view"], context["request"]):
            vars(part).clear()
        return
    # Exceptions and templates leave cycles too, which only a collection frees.
    _uncollected += size
    if _uncollected > MOST_UNCOLLECTED:
        _uncollected = 0
        gc.collect()
