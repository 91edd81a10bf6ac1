"""Makes a project's files, for tests of what the engine reads from source text."""

import importlib
import itertools
import sys
import textwrap

_numbers = itertools.count()


def imported(folder, **files):
    """The module `feeds` of a new package with these files. PACKAGE in them stands for its name."""
    name = f"project{next(_numbers)}"
    (package := folder / name).mkdir()
    for module, text in {"__init__": "", **files}.items():
        (package / f"{module}.py").write_text(textwrap.dedent(text).replace("PACKAGE", name))
    sys.path.append(str(folder))
    try:
        importlib.invalidate_caches()
        return importlib.import_module(f"{name}.feeds")
    finally:
        sys.path.remove(str(folder))
