"""What a binding's pages show of its bundle."""

import json
from collections.abc import Iterable, Iterator

from changes.admin.markup import Table, warning
from changes.utils.text import many
from feedsite.directory.models import Binding
from feedsite.directory.spiffe import bundles
from feedsite.directory.spiffe.describing import describe
from feedsite.trust.formats import Document, tidy
from feedsite.trust.serving import why_withheld

KEY_HEADINGS = ("Use", "Type", "Name", "Public key")


def keys(binding: Binding) -> Table:
    rows = [(*describe(key), _served(key)) for key in map(tidy, json.loads(binding.bundle)["keys"])]
    return Table("Its keys", (*KEY_HEADINGS, "Served while active"), rows)


def replacement(binding: Binding, bundle: bundles.Bundle, *, resets: bool) -> Iterator[Table]:
    gone, new = bundles.difference(binding.bundle, bundle.text)
    rows = [("Removed", *describe(key)) for key in gone]
    rows += [("Added", *describe(key)) for key in new]
    before, after = json.loads(binding.bundle), json.loads(bundle.text)
    # The digest ties the confirmation to this very bundle.
    footer = f"Kept: {many(len(after['keys']) - len(new), 'key')}. SHA-256 {bundle.sha256}."
    yield Table("Keys that come and go", ("Change", *KEY_HEADINGS), rows, footer)

    last = int(binding.sequence)
    lowest = (bundle.sequence or 0) if resets else max(last, bundle.sequence or 0)
    values = [
        (name, before.get(name, "none"), after.get(name, "none")) for name in bundles.COUNTERS
    ]
    values.append(("Lowest sequence accepted", last, lowest))
    values.append(("Outdated by a restore", "yes" if binding.is_bundle_outdated else "no", "no"))
    if changed := [(name, str(old), str(new)) for name, old, new in values if old != new]:
        yield Table("What else changes", ("Value", "From", "To"), changed)


def warnings(texts: Iterable[str]) -> Iterator[Table]:
    """As a table, since a verb acts only once its tables have been seen."""
    if rows := [(warning(text),) for text in texts]:
        yield Table("Check this bundle", ("Warning",), rows)


def _served(key: Document) -> str:
    if problem := why_withheld(key):
        return warning(f"No: {problem}")
    return "With ?include=wit" if key["use"] == "wit-svid" else "Yes"
