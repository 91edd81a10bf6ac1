"""Faults that change tables and fire no trigger."""

import secrets

TABLES = ["shop_article", "shop_memo", "shop_entry", "shop_folder", "shop_sheet"]
SLOTS, IDS_IN_SLOT = 4, 3


class TableFaults:
    def __init__(self, database, dice):
        self.database, self.run, self.dice = database, database.run, dice
        # The ranges of shop_entry's ids that have a partition.
        self.slots = set()
        self.menu = [self.lose_triggers]
        if database.is_postgresql:
            self.menu += [self.pause_triggers, self.create_partition, self.attach_partition]
            self.menu += [self.detach_partition, self.drop_partition, self.truncate_partition]

    def lose_triggers(self):
        table = self.dice.choice(TABLES)
        if not self.database.is_postgresql:
            query = "SELECT name FROM sqlite_master WHERE type = 'trigger' AND tbl_name = '{}'"
            losses = [f'DROP TRIGGER IF EXISTS "{it}"' for (it,) in self.run(query.format(table))]
        elif self.dice.random() < 0.5:
            losses = [f"ALTER TABLE {table} DISABLE TRIGGER USER"]
        else:
            query = "SELECT tgname FROM pg_trigger WHERE tgrelid = '{}'::regclass"
            names = self.run(f"{query.format(table)} AND NOT tgisinternal")
            losses = [f'DROP TRIGGER IF EXISTS "{it}" ON {table}' for (it,) in names]
        self.run(*losses, _write_to(table))

    def pause_triggers(self):
        table = self.dice.choice(TABLES)
        switch = f"ALTER TABLE {table} {{}} TRIGGER USER"
        self.run(
            "SET CONSTRAINTS ALL IMMEDIATE",
            *(switch.format("DISABLE"), _write_to(table), switch.format("ENABLE")),
        )

    def create_partition(self):
        slot = self._free_slot()
        self.run(f"CREATE TABLE part_{slot} PARTITION OF shop_entry {_bounds(slot)}", _fill(slot))

    def attach_partition(self):
        slot = self._free_slot()
        self.run(
            f"CREATE TABLE part_{slot} (LIKE shop_entry INCLUDING DEFAULTS)",
            _fill(slot),
            f"ALTER TABLE shop_entry ATTACH PARTITION part_{slot} {_bounds(slot)}",
        )

    def detach_partition(self):
        self.slots.remove(slot := self._taken_slot())
        self.run(f"ALTER TABLE shop_entry DETACH PARTITION part_{slot}")

    def drop_partition(self):
        self.slots.remove(slot := self._taken_slot())
        self.run(f"DROP TABLE part_{slot}")

    def truncate_partition(self):
        self.run(f"TRUNCATE part_{self._taken_slot()}")

    def _free_slot(self):
        if len(self.slots) == SLOTS:
            self.drop_partition()
        self.slots.add(slot := self.dice.choice(sorted(set(range(SLOTS)) - self.slots)))
        # A detached one may be left.
        self.run(f"DROP TABLE IF EXISTS part_{slot}")
        return slot

    def _taken_slot(self):
        # Otherwise the table would mostly have no partition, and nothing to lose.
        while len(self.slots) < 2:
            self.create_partition()
        return self.dice.choice(sorted(self.slots))


def _write_to(table):
    if table == "shop_sheet":
        return "DELETE FROM shop_sheet WHERE id % 2 = 0"
    return f"UPDATE {table} SET amount = amount + 1"


def _bounds(slot):
    return f"FOR VALUES FROM ({slot * IDS_IN_SLOT}) TO ({(slot + 1) * IDS_IN_SLOT})"


def _fill(slot):
    rows = [
        f"({slot * IDS_IN_SLOT + n}, {n}, 'text-{n}-{secrets.token_hex(6)}')"
        for n in range(IDS_IN_SLOT)
    ]
    return f"INSERT INTO part_{slot} (id, customer, text) VALUES {', '.join(rows)}"
