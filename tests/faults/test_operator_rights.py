"""Groups and permissions that were taken from an operator outlive a restore."""

import pytest

from tests.faults.test_takebacks import do, quiet, snapshot  # noqa: F401

pytestmark = pytest.mark.portable

PRELUDE = """
from django.contrib.auth.models import Group, Permission
group = lambda name: Group.objects.get(name=name)
right = Permission.objects.get(codename="view_note")
"""
# Each case has a user and a group of its name. The user is in the group, and both have the right.
CASES = {
    "leaves": "u.groups.remove(g)",
    "cleared": "u.groups.clear(), u.user_permissions.clear(), g.permissions.clear()",
    "set": "u.groups.set([]), u.user_permissions.set([]), g.permissions.set([])",
    "reverse": "g.user_set.clear(), right.user_set.remove(u), right.group_set.remove(g)",
    "disbanded": "g.delete()",
    "replaced": "u.delete(), User.objects.create(username='replaced')",
    "renamed": "u.username = g.name = 'new'; u.save(), g.save(), u.groups.clear()",
    "only_renamed": "g.name = 'newer'; g.save()",
    "again": "u.groups.clear(), g.permissions.clear()\ng.user_set.add(u), right.group_set.add(g)",
    "twice": "u.groups.clear(), u.groups.add(g), u.groups.clear()",
}
# Whether the user is in the group, whether the user has the right, and whether the group has.
LEFT = {
    "leaves": [0, 1, 1],
    "cleared": [0, 0, 0],
    "set": [0, 0, 0],
    "reverse": [0, 0, 0],
    "disbanded": [0, 1, 0],
    "replaced": [0, 0, 1],
    "renamed": [0, 1, 1],
    "only_renamed": [1, 1, 1],
    "again": [1, 1, 1],
    "twice": [0, 1, 1],
}
GIVE = f"""{PRELUDE}
for name in {list(CASES)}:
    u, g = User.objects.create(username=name), Group.objects.create(name=name)
    u.groups.add(g), u.user_permissions.add(right), g.permissions.add(right)
"""
TAKE = PRELUDE + "".join(f"u, g = user({n!r}), group({n!r})\n{code}\n" for n, code in CASES.items())
STATE = f"""{PRELUDE}
from changes import upkeep
upkeep.prepare()
rows = lambda name: (user(name).groups, user(name).user_permissions, group(name).permissions)
print(json.dumps({{name: [it.count() for it in rows(name)] for name in {list(CASES)}}}))
"""


def test_restore_keeps_lost_groups_and_permissions_unless_it_is_exact(quiet, tmp_path):  # noqa: F811
    before = do(quiet, GIVE + STATE)
    quiet.run("backup", file := tmp_path / "backup")
    do(quiet, TAKE)
    printed = quiet.run("restore", file, "--no-input").stdout
    assert "keeps the removal of leaves from the group leaves." in printed
    assert "keeps the removal of notes.view_note from the operator set." in printed
    assert do(quiet, STATE) == LEFT

    printed = quiet.run("restore", file, "--no-input", "--exact").stdout
    assert "undoes the removal of notes.view_note from the group disbanded." in printed
    assert do(quiet, STATE) == before


def test_a_restore_by_other_means_keeps_lost_groups_and_permissions(quiet, tmp_path):  # noqa: F811
    do(quiet, GIVE)
    put_back = snapshot(quiet, tmp_path / "dump")
    do(quiet, TAKE)
    put_back()
    assert do(quiet, STATE) == LEFT
