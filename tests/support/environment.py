import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
OURS = ("FEEDSITE_", "REDIS_URL", "SECRET_KEY")
POSTGRES_URL = url if (url := os.environ.get("DATABASE_URL", "")).startswith("postgres") else None


def clean_environment(**variables):
    """For a child process, which must not inherit this one's database or settings."""
    # Without bytecode, each of hundreds of processes would compile the project again.
    private = (*OURS, "DATABASE_URL", "DJANGO_SETTINGS_MODULE", "PYTHONDONTWRITEBYTECODE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(private)}
    # A crash then leaves its threads' stacks in the log.
    kept["PYTHONFAULTHANDLER"] = "1"
    return kept | {name: str(value) for name, value in variables.items() if value is not None}
