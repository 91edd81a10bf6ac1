"""The real settings, in a throwaway data folder, whatever the developer's shell has set."""

import atexit
import os
import shutil
import tempfile

from tests.support.environment import OURS, POSTGRES_URL

for _name in [name for name in os.environ if name.startswith(OURS)]:
    del os.environ[_name]
os.environ["FEEDSITE_DATA_DIR"] = tempfile.mkdtemp(prefix="feedsite-tests-")
os.environ["FEEDSITE_RATE_LIMITS"] = "off"
atexit.register(shutil.rmtree, os.environ["FEEDSITE_DATA_DIR"], ignore_errors=True)

from feedsite.settings import *  # noqa: E402, F403
from feedsite.settings import DATA_DIR, DATABASES, INSTALLED_APPS, MIDDLEWARE  # noqa: E402

INSTALLED_APPS += ["taggit", "tests.shop", *["django.contrib.postgres"] * bool(POSTGRES_URL)]
# Tests of a real server cover it. Here its timed checks would upset the counts of queries.
MIDDLEWARE.remove("feedsite.web.restore_gate.RestoreGate")
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
# Django would test SQLite in memory, where locks and the write-ahead log behave differently.
if "sqlite" in DATABASES["default"]["ENGINE"]:
    DATABASES["default"]["TEST"] = {"NAME": str(DATA_DIR / "test.sqlite3")}
