"""The bundle endpoint beside /v1/resolve, with 1,000 bindings and with 100,000."""

from tests.benchmarks import data
from tests.benchmarks.bench import say
from tests.benchmarks.load import Load

BINDINGS = """
from changes.guard import untracked
from feedsite.directory.models import Binding
from feedsite.directory.spiffe.bundles import parse
from tests.directory.making import bundle, jwk, verified
owner, keys = verified("example.com").organization, parse(bundle(jwk(), jwk("x509-svid")))
common = dict(organization=owner, state="active", version=1, verified_by="operator")
common |= dict(bundle=keys.text, bundle_sha256=keys.sha256)
with untracked():
    bindings = (Binding(f"bnd_{n}", trust_domain=f"s{n}.example.com", **common) for n in range(%d))
    Binding.objects.bulk_create(bindings, batch_size=1000)
"""


def run(bench):
    for name, database in [("PostgreSQL", bench.database), ("SQLite", lambda: None)]:
        for count in (1000, bench.scaled(100_000)):
            node = bench.node(database())
            node.run("migrate"), node.python(BINDINGS % count), data.settle(node), node.start()
            names = [f"s{n}.example.com" for n in range(0, count, max(1, count // 1000))]
            paths = ("/v1/bundles/", "/v1/resolve?trust_domain=")
            loads = {path: Load(node.url, [path + name for name in names]) for path in paths}
            ours, theirs = (result.rate for result in bench.compare(loads).values())
            say(
                f"{name}: bundles of {count:,}", f"{ours:,.0f}/s, {ours / theirs:.1f} times resolve"
            )
            node.stop()
