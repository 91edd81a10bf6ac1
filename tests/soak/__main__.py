"""`make soak`: writers and readers under random faults, and a check that the promise held."""

import argparse
import os
import secrets
import sys
from importlib import import_module

import django

DATABASES = ("sqlite", "postgresql", "pgbouncer")
PROJECTS = {
    "feedsite": "tests.soak.run",
    "own": "tests.soak.own.run",
    "platform": "tests.soak.platform.run",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("databases", nargs="*", help=f"any of {', '.join(DATABASES)}; default: all")
parser.add_argument("--project", choices=PROJECTS, help="default: all")
parser.add_argument("--faults", type=int, default=100, help="for each; default: %(default)s")
parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
options = parser.parse_args()
if unknown := set(options.databases) - set(DATABASES):
    parser.error(f"there is no database {unknown.pop()}")

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
django.setup()
failed = False
for project in [options.project] if options.project else PROJECTS:
    soak = import_module(PROJECTS[project]).soak
    for database in options.databases or DATABASES:
        if (project, database) == ("platform", "sqlite"):
            continue
        print(f"{project}, {database}, seed {options.seed}", flush=True)
        problems, summary = soak(database, options.seed, options.faults)
        print(summary, *problems, "FAILED" if problems else "OK", sep="\n", flush=True)
        failed |= bool(problems)
sys.exit(failed)
