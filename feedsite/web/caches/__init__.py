"""The Django caches in which django-ratelimit keeps its counts."""
