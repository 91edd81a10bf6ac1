"""Faults that run `migrate`, or change which releases are running. One comes at a time."""


class Deploys:
    def __init__(self, site, dice):
        self.site, self.dice = site, dice
        self.menu = [
            *(self.deploy_function, self.deploy_column, self.deploy_declaration, self.drop_column),
            *(self.end_roll_out, self.migrate_data, self.kill_migrate),
        ]

    def end_roll_out(self):
        kept = self.dice.choice(self.site.fitting())
        for release in [it for it in self.site.running if it is not kept]:
            self.site.retire(release)
        return kept

    def deploy_function(self):
        if self.site.installed == "listed":
            self._deploy("wide")
        self._deploy(self.site.installed, must_migrate=self.dice.random() < 0.4)

    def replace_function(self):
        """A deploy that is sure to repair, and after which the same records are shown."""
        self._deploy("narrow" if self.site.installed == "narrow" else "wide")

    def deploy_column(self):
        """Going back leaves the column in the table."""
        self._deploy("wide" if self.site.installed == "narrow" else "narrow")

    def deploy_declaration(self):
        self._deploy("wide" if self.site.installed == "listed" else "listed")

    def drop_column(self):
        """A rollback that also undoes the migration, under the code that needs it."""
        self.site.expect(self.site.releases[0])
        self.site.manage(self.site.releases[-1], "migrate", "shop", "0001")
        self._deploy("narrow")

    def kill_migrate(self):
        release = self.dice.choice(self.site.releases)
        self.site.note(f"{release.edition} runs migrate, and is killed")
        self.site.expect(release)
        release.run("manage", "migrate", seconds=self.dice.uniform(0.05, 0.6))
        self._deploy(release.declaration)

    def migrate_data(self):
        self.site.database.run("DELETE FROM django_migrations WHERE app = 'chores'")
        self.site.migrate(self.dice.choice(self.site.fitting()))

    def _deploy(self, declaration, must_migrate=True):
        """Beside one release that stays. The new one starts before or after its `migrate`."""
        site, old = self.site, self.end_roll_out()
        fitting = [it for it in site.releases if it.declaration == declaration]
        new = self.dice.choice([it for it in fitting if it is not old] or fitting)
        steps = [site.start] * (new is not old) + [site.migrate] * must_migrate
        for step in self.dice.sample(steps, len(steps)):
            step(new)
