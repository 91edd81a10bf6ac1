from django.conf import settings
from rest_framework.permissions import AllowAny

from changes.feeds import Change, Feed
from shop import trouble
from shop.models import Account, Article, Entry, Folder, Item, Memo, Meter

# Each release has another number here, so only the text tells their functions apart.
EDITION = 0

READ = ["customer", "text", "hidden", "amount", "written", "withdrawn"]
FIELDS = READ if settings.SOAK["declaration"] == "listed" else None

shop = Feed("shop", scopes=["customer"], snapshot=True, permission_classes=[AllowAny])
ledger = Feed("ledger", permission_classes=[AllowAny])


@shop.track(Article, exact=True, fields=FIELDS)
@shop.track(Memo, exact=True, in_transaction=True)
@shop.track(Entry, exact=True)
@shop.track(Item, exact=True)
@shop.track(Folder, exact=True, related=["sheets"])
def describe(record, change):
    trouble.meet(record)
    data = {name: getattr(record, name) for name in ("customer", "amount", "written")}
    if since := record.hidden_since():
        if record.pk % 2:
            return None
        # A deletion does not say why, so the others tell readers which text has been hidden.
        data |= {"hides": record.text.rpartition("-")[2], "since": since}
    else:
        data["text"] = record.text
        if isinstance(record, Folder) and change != "deleted":
            data["sheets"] = sorted(sheet.text for sheet in record.sheets.all())
    scopes = {"customer": [record.customer]}
    return Change(f"record.{change}", data=data | {"edition": EDITION}, scopes=scopes)


@ledger.track(Account)
@ledger.track(Meter)
def describe_account(account, change):
    trouble.meet(account)
    data = {"id": account.pk, "step": account.step, "edition": EDITION}
    return Change(f"account.{change}", data=data)
