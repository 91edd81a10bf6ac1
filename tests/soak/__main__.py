"""`make soak`: writers and readers under random faults, and a check that the promise held."""

import argparse
import os
import secrets
import sys
from importlib import import_module

import django

DATABASES = ("sqlite", "postgresql", "pgbouncer")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("databases", nargs="*", help=f"any of {', '.join(DATABASES)}; default: all")
parser.add_argument("--faults", type=int, default=100, help="for each; default: %(default)s")
parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
options = parser.parse_args()
if unknown := set(options.databases) - set(DATABASES):
    parser.error(f"there is no database {unknown.pop()}")

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
django.setup()
failed = False
for database in options.databases or DATABASES:
    print(f"{database}, seed {options.seed}", flush=True)
    problems, summary = import_module("tests.soak.run").soak(database, options.seed, options.faults)
    print(summary, *problems, "FAILED" if problems else "OK", sep="\n", flush=True)
    failed |= bool(problems)
sys.exit(failed)
