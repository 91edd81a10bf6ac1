"""The real settings, in a throwaway data folder, whatever the developer's shell has set."""

import atexit
import os
import shutil
import tempfile

from tests.support.environment import OURS

for _name in [name for name in os.environ if name.startswith(OURS)]:
    del os.environ[_name]
os.environ["FEEDSITE_DATA_DIR"] = tempfile.mkdtemp(prefix="feedsite-tests-")
os.environ["FEEDSITE_RATE_LIMITS"] = "off"
atexit.register(shutil.rmtree, os.environ["FEEDSITE_DATA_DIR"], ignore_errors=True)

from feedsite.settings import *  # noqa: E402, F403
from feedsite.settings import SILENCED_SYSTEM_CHECKS  # noqa: E402

# Each test's rollback would look like a restore.
CHANGES_STATE_DIR = None
SILENCED_SYSTEM_CHECKS += ["changes.W001"]
