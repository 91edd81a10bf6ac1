"""Keeps the garbage collector's pauses short in a worker, and its garbage small."""

import gc

from django.http import HttpResponseBase

# Python's default. A request's cycles can hold megabytes, so they must not pile up.
THRESHOLD = 700
# Waking a waiter makes a few objects that are no garbage, and would only set collections off.
PER_WAITER = 5


def settle() -> None:
    """What is loaded by now lives for ever, so collections need not visit it."""
    gc.collect()
    gc.freeze()
    allow_for(0)


def allow_for(waiters: int) -> None:
    gc.set_threshold(THRESHOLD + PER_WAITER * waiters)


def take_apart(response: HttpResponseBase) -> None:
    """DRF's view, request and response refer to each other, and would await a collection."""
    context = getattr(response, "renderer_context", {})
    for part in (response, context.get("view"), context.get("request")):
        if part is not None:
            vars(part).clear()
