"""Every page of the admin and the board, and the removal of one account's posts."""

import re
import statistics
import time

from tests.benchmarks import data
from tests.benchmarks.bench import say
from tests.support.waiting import in_thread

# A thousand organizations, each with a claim, a delegation and ten bindings.
DIRECTORY = """
from django.db import transaction
from changes.utils.ids import new_id
from feedsite.directory.models import *
from tests.directory.making import bundle
text = bundle().decode()
with transaction.atomic():
    for n in range(1000):
        ours = {"organization": Organization.objects.create(id=new_id("org"), name=f"Firm {n}")}
        name, proven = f"firm-{n}.example", {"state": "verified", "verified_by": "operator"}
        claim = Claim.objects.create(id=new_id("clm"), domain=name, **proven, **ours)
        Delegation.objects.create(id=new_id("dlg"), claim=claim, domain=f"d.{name}", **ours)
        ours |= {"bundle": text, "state": "active", "version": 1}
        Binding.objects.bulk_create(
            Binding(id=new_id("bnd"), trust_domain=f"s{k}.{name}", **ours) for k in range(10)
        )
"""
KNOWN = {
    "note": "SELECT max(note_id) FROM notes_report",
    "uid": "SELECT uid FROM notes_note ORDER BY id LIMIT 1",
    "account": "SELECT min(id) FROM notes_account",
    "actor": "SELECT uid FROM notes_account ORDER BY id LIMIT 1",
    "reported": "SELECT uid FROM notes_note WHERE id = (SELECT max(note_id) FROM notes_report)",
    "deep": "SELECT uid FROM notes_note ORDER BY id LIMIT 1 OFFSET 500",
    "root": "SELECT uid FROM notes_note WHERE NOT is_withdrawn"
    " AND id IN (SELECT derived_from_id FROM notes_note) ORDER BY id LIMIT 1",
    "report": "SELECT uid FROM notes_report ORDER BY id LIMIT 1",
    "flag": "SELECT max(id) FROM notes_report WHERE outcome = 'flag' AND NOT is_erased",
    "event": "SELECT min(id) FROM changes_event",
    "sequence": "SELECT min(position) FROM changes_event WHERE feed = 'notes'",
    **{it: f"SELECT min(id) FROM directory_{it}" for it in ("organization", "claim", "binding")},
}
PAGES = {
    "": "/ /docs /topics /topics?after=topic-5 /admin/",
    "/board?": "after={deep} topic=topic-7 topic=topic-7&after={deep} topic=quiet",
    "/threads/": "{uid} {root} {root}?after={deep}",
    "/admin/changes/": "epoch/ epoch/do/rotate/ event/{event}/change/ event/{event}/do/forget/",
    "/admin/changes/event/cursor/?cursor=": "{cursor} {scoped} /changes?actor_id={actor}"
    " /changes?since={cursor}%26include=record topic=topic-7%26since={scoped}",
    "/admin/changes/event/?": "q= feed=directory type=withdrawal audience=private time=day"
    " time=2020-01-01 feed=notes&type=report&audience=public&time=week q=nothing q={uid}"
    " q={sequence} q=https://a.example/notes/{uid}&feed=notes q={report} record={report}"
    " subject={uid} record={uid}&type=note&audience=public",
    "/admin/notes/note/": "? ?state=withdrawn ?state=published"
    " ?flagged=yes ?q=topic-7 ?q={uid} ?q={actor} ?q=nothing ?q=usual"
    " ?before=500 {note}/change/ {note}/history/ do/withdraw/?id={note}&id=1"
    " do/withdraw/?{fifty} ?account={actor} ?account={actor}&q=nothing ?account={actor}&flagged=yes"
    " ?account={actor}&before=5000 ?account=nobody",
    "/admin/notes/report/": "? ?outcome__exact=flag ?outcome__exact=failed ?q={actor} ?q=nothing"
    " ?account={actor} ?account={actor}&q=nothing ?account={actor}&outcome__exact=failed"
    " ?note={reported} do/erase/?{fifty}",
    "/admin/notes/flag/": "? ?q=nothing ?q={actor} ?before={flag} {flag}/change/"
    " {flag}/do/withdraw/",
    "/admin/notes/": "withdrawal/ withdrawal/?q=nothing account/ account/?q=nothing"
    " account/{account}/change/ account/{account}/do/remove_posts/"
    " account/{account}/do/erase_label/",
    "/admin/directory/": "organization/ organization/?q=nothing organization/{organization}/change/"
    " claim/ claim/?lapsing=yes claim/{claim}/change/ claim/{claim}/do/revoke/ claim/do/create/"
    " delegation/ binding/ binding/?q=nothing binding/?q=spiffe://s1.firm-7.example"
    " binding/{binding}/change/ binding/{binding}/history/ binding/do/create/",
}


def measure(node, name):
    node.python(DIRECTORY)
    data.settle(node)
    assert node.log_in(node.password)
    known = {key: node.sql(query)[0][0] for key, query in KNOWN.items()}
    known["cursor"] = node.get("/changes", limit=1).json()["next_cursor"]
    known["scoped"] = node.get("/changes", limit=1, topic="topic-7").json()["next_cursor"]
    known["fifty"] = "&".join(f"id={n}" for n in range(1, 51))
    times = {}
    for path in (start + end for start, ends in PAGES.items() for end in ends.split()):
        answers = [node.get(path.format(**known)).raise_for_status() for _ in range(3)]
        times[path] = statistics.median(answer.elapsed.total_seconds() for answer in answers) * 1000
    slowest = ", ".join(f"{times[it]:.0f} ms {it}" for it in sorted(times, key=times.get)[:-6:-1])
    say(
        f"{name}: {len(times)} pages",
        f"median {statistics.median(times.values()):.0f} ms; {slowest}",
    )
    remove(node, name, known["account"])


def remove(node, name, account):
    url, auth, waits = f"/admin/notes/account/{account}/do/remove_posts/", node.register(), []
    form = dict(re.findall('type="hidden" name="(.*?)" value="(.*?)"', node.get(url).text))
    started = time.perf_counter()
    order = in_thread(node.http.post, url, data=form | {"notes": "on", "reports": "on"})
    while not (done := node.sql("SELECT withdrawn, erased FROM notes_removal WHERE is_done")):
        sent = time.perf_counter()
        node.post(auth)
        waits.append(time.perf_counter() - sent)
        time.sleep(0.02)
    assert order.result().status_code == 302
    result = (
        f"{time.perf_counter() - started:.0f} s; another writer took at most {max(waits):.2f} s"
    )
    say("{}: removing {:,} notes and {:,} reports".format(name, *done[0]), result)
