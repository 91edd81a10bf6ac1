import os
import shutil
from pathlib import Path

import pytest

# Debian keeps servers off the PATH.
ELSEWHERE = ["/usr/sbin", *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)]


def program(*names):
    """The path of the first that is installed. Without one the test is skipped, except in CI."""
    path = os.pathsep.join([*map(str, ELSEWHERE), os.environ["PATH"]])
    for name in names:
        if found := shutil.which(name, path=path):
            return found
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    stop(f"{names[0]} is not installed")
