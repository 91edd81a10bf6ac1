"""A handler's rate and delay, with and without 1,000 failed deliveries."""

from tests.benchmarks import publishing, updates
from tests.benchmarks.bench import say
from tests.benchmarks.subscriptions import latency, upkeep

HANDLERS = """
import time

@orders.on("timed", Order, change="created")
def timed(event):
    now = time.time()
    with open("arrived", "a") as file:
        file.write(f"{event['data']['id']} {now}\\n")

@orders.on("paid", Order, becomes={"status": "paid"})
def paid(event):
    assert event["data"]["note"] != "bad"
"""
CREATE = "total=1, placed='2027-01-01T00:00Z'"
RATES = """
import io, json, time
from changes.log.numbering import number_all
from changes.subscriptions import actions, foreground
from changes.subscriptions.models import FailedDelivery
from shop.feeds import orders
from shop.models import Order

def rate(rows, **values):
    count = rows.update(**values)
    number_all(orders)
    started = time.perf_counter()
    foreground.work(actions.find("paid"), lambda worker: worker.run())
    return count / (time.perf_counter() - started)

bad, rest = Order.objects.filter(pk__lte=1000), Order.objects.filter(pk__gt=1000)
def rates():
    return [rate(rest, status=str(time.time())), rate(rest.filter(pk__lte=4000), status="paid")]

found = [rates() for _ in range(2)][1:]
rate(bad, status="paid", note="bad")
assert FailedDelivery.objects.count() == 1000
# As if they had been failing for some minutes, with their retries spread over the longest pause.
now = time.time()
for it in FailedDelivery.objects.all():
    it.failures, it.retry_at = 10, int((now + it.pk % 1000 * 0.6) * 1e6)
    it.save()
found += [rates() for _ in range(2)][1:]
print(json.dumps(found))
"""


def run(bench):
    rows = max(5000, bench.scaled(100_000))
    for name, database in [("PostgreSQL", bench.database), ("SQLite", lambda: None)]:
        project = updates.project(bench, database(), publishing.WITH_FIELDS + HANDLERS, rows)
        with upkeep(project):
            times = latency(project, max(50, bench.scaled(500)), 0.2, CREATE)
        say(f"{name}: commit to handler", times)
        free, failing = project.python(RATES)
        for case, usual, now in zip(["passed over", "handled"], free, failing, strict=True):
            result = f"{usual:,.0f}/s, and {now / usual:.0%} of that with 1,000 failed deliveries"
            say(f"{name}: events {case}", result)
