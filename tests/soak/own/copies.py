"""A dump that is loaded elsewhere and written to, with its own state folder and upkeep."""

import shutil

# Longer than a copied lease, and than the wait to tell a copy from a failover.
SECONDS = 2.5
COPIED = "only in the copy"


class Copies:
    def __init__(self, site):
        self.site, self.menu = site, [self.load_dump_elsewhere]

    def load_dump_elsewhere(self):
        site, state = self.site, self.site.folder / "state-of-copy"
        # During a deploy, the release that fits may be still to start.
        release = (site.fitting() or site.releases)[0]
        name = site.database.copy()
        # In the webhook's own scope.
        insert = f"INSERT INTO shop_article (id, customer, text) VALUES (100, 0, '{COPIED}')"
        site.database.run(insert, name=name)
        shutil.rmtree(state, ignore_errors=True)
        upkeep = release.fork("upkeep", name, state)
        has_ended = upkeep.has_ended(SECONDS)
        upkeep.kill()
        assert not has_ended, "The copy's upkeep ended by itself."
