from pathlib import Path

from django.db import connection

from changes.errors import Refusal


def output_path(name: str) -> Path:
    """Where a command may write a file: never over the live database or a device."""
    path = Path(name).resolve()
    if path == Path(connection.settings_dict["NAME"]).resolve() and connection.vendor == "sqlite":
        raise Refusal(f"{name!r} is the live database. Choose another file.")
    if name == "-" or (path.exists() and not path.is_file()):
        raise Refusal(f"{name!r} is not a regular file. Name a file, not a pipe or a folder.")
    if not path.parent.is_dir():
        raise Refusal(f"The folder of {name!r} does not exist.")
    return path
