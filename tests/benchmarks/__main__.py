"""`make bench`. The method and the figures are in docs/engine and docs/site, in performance.md."""

import argparse
import os
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import django

from tests.benchmarks.bench import Bench
from tests.benchmarks.chart import Chart
from tests.support.environment import ROOT
from tests.support.postgres import cluster

SECTIONS = (
    "peers",
    "tracking",
    "updates",
    "publishing",
    "writers",
    "healing",
    "documents",
    "observing",
    "waiters",
    "snapshot",
    "copies",
    "destinations",
    "subscriptions",
    "handlers",
    "many_feeds",
    "bundles",
    "bulk",
    "bulk_sqlite",
    "growth",
    "search",
    "memory",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
parser.add_argument(
    "--scale", type=float, default=1, help="multiplies sizes and times, such as 0.1 or 5"
)
parser.add_argument(
    "--quick", action="store_const", dest="scale", const=0.03, help="rough, in under 10 minutes"
)
options = parser.parse_args()
if unknown := set(options.sections) - set(SECTIONS):
    parser.error(f"there is no section {unknown.pop()}")

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
django.setup()
chart, failed = Chart(), []
with tempfile.TemporaryDirectory() as folder, cluster(durable=True) as server:
    for name in options.sections or SECTIONS:
        print(f"\n== {name}, from {time.strftime('%X')}", flush=True)
        try:
            with ExitStack() as stack:
                bench = Bench(Path(folder, name), server, stack, options.scale, chart)
                import_module(f"tests.benchmarks.{name}").run(bench)
        except Exception:
            # The other sections take an hour, and do not depend on this one.
            traceback.print_exc()
            failed.append(name)
if chart.groups:
    is_whole = options.scale == 1 and not options.sections
    print("\nDrew", chart.draw(ROOT / ("docs" if is_whole else "build") / "performance.svg"))
if failed:
    sys.exit(f"Failed: {', '.join(failed)}")
