"""Random writes of every kind, through this release's models."""

import random
import secrets
import time
from contextlib import suppress

from django.db import DatabaseError, transaction
from django.db.models import F

from shop.models import HAS_WITHDRAWN, Account, Article, Entry, Folder, Item, Memo, Meter
from shop.trouble import Trouble

ACCOUNTS, CUSTOMERS = 4, 3
# How many ids each has.
SIZES = {Article: 6, Memo: 6, Folder: 4, Entry: 12}
ITEM_IDS, METER_IDS = range(100, 130), range(100, 114)


def token(customer):
    return f"text-{customer}-{secrets.token_hex(6)}"


def fill():
    Account.objects.bulk_create(Account(id) for id in range(ACCOUNTS))
    Meter.objects.bulk_create(Meter(id) for id in METER_IDS)
    # Long, so that their append is larger than any buffer for one message.
    Item.objects.bulk_create(Item(id, 2, token(2).ljust(1000, ".")) for id in ITEM_IDS)
    for model in (Article, Memo, Folder):
        for id in range(SIZES[model]):
            create(model, id)


def write_for_ever():
    while True:
        time.sleep(random.uniform(0, 0.12))
        # A column or a partition may be missing, and a function may fail its own transaction.
        with suppress(DatabaseError, Trouble), transaction.atomic():
            if random.random() < 0.25:
                Account.objects.filter(pk=random.randrange(ACCOUNTS)).update(step=F("step") + 1)
            else:
                model = random.choice(list(SIZES))
                id = random.randrange(SIZES[model])
                for _ in range(random.choice([1, 1, 1, 2])):
                    write(model, id)
            transaction.set_rollback(random.random() < 0.05)


def create(model, id):
    customer = random.randrange(CUSTOMERS)
    model.objects.create(id=id, customer=customer, text=token(customer), written=time.monotonic())


def write(model, id):
    # Without the lock, a stale instance could show a hidden text again.
    if not (record := model.objects.select_for_update().filter(pk=id).first()):
        create(model, id)
    elif values := random.choice(EDITS)(record):
        values["written"] = time.monotonic()
        if random.random() < 0.5:
            model.objects.filter(pk=id).update(**values)
        else:
            vars(record).update(values)
            record.save()


def reword(record):
    return {"text": token(record.customer)}


def count(record):
    return {"amount": record.amount + 1}


def move(record):
    customer = random.randrange(CUSTOMERS)
    if isinstance(record, Folder):
        record.sheets.update(text=token(customer))
    return {"customer": customer, "text": token(customer)}


def hide(record):
    if HAS_WITHDRAWN and random.random() < 0.6:
        return {"withdrawn": time.monotonic()}
    return {"hidden": True}


def show(record):
    return reword(record) | {"hidden": False} | ({"withdrawn": 0} if HAS_WITHDRAWN else {})


def delete(record):
    record.delete()


def file_sheet(record):
    if not isinstance(record, Folder):
        return count(record)
    if record.sheets.count() > random.randrange(3):
        record.sheets.first().delete()
    else:
        record.sheets.create(text=token(record.customer))


EDITS = [reword, count, move, hide, show, show, delete, file_sheet, file_sheet]
