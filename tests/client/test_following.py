"""The client against scripted answers, including those of other implementations."""

import json
import subprocess
import sys
import time
from contextlib import closing
from itertools import islice
from types import SimpleNamespace

import pytest

from changes.client import follower, http_pages, state
from feedsite.client import ClientError, ResyncNeeded, follow, resolve
from tests.support.environment import ROOT, clean_environment


@pytest.fixture(autouse=True)
def sleeps(monkeypatch):
    slept = []
    clock = SimpleNamespace(sleep=slept.append, monotonic=lambda: 0, time=time.time)
    for module in (follower, http_pages):
        monkeypatch.setattr(module, "time", clock)
    return slept


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state.json"


def notes(ids, cursor="end", more=False, first_sequence=1, base=2 * 10**15):
    items = [
        {"sequence": base + n, "type": "note", "id": id} for n, id in enumerate(ids, first_sequence)
    ]
    return 200, {"items": items, "next_cursor": cursor, "has_more": more, "poll_after_seconds": 7}


def directory(ids, cursor="end"):
    return 200, {"events": [{"id": id} for id in ids], "next_cursor": cursor, "has_more": False}


GONE = 410, {"message": "expired", "next_cursor": "head"}


def drain(peer, *answers, path="/feed", **options):
    peer.answers += answers
    return [event["id"] for event in follow(peer.url + path, once=True, **options)]


def test_it_imports_without_django():
    code = "import sys, feedsite.client, changes.__main__; sys.exit('django' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code], cwd=ROOT, env=clean_environment()) == 0


def test_an_event_whose_handler_failed_comes_again_and_earlier_ones_do_not(peer, file):
    peer.answers.append(notes("abc"))
    events = follow(f"{peer.url}/feed", state=file)
    assert [event["id"] for event in islice(events, 2)] == ["a", "b"]
    events.close()
    assert drain(peer, notes("abc"), state=file) == ["b", "c"]
    assert drain(peer, notes(""), state=file) == []
    assert [asked.get("since") for asked in peer.asked] == [None, None, "end"]


def test_it_honours_retry_after_and_backs_off_on_failures(peer, sleeps):
    failures = [(429, {}, ("Retry-After", "42")), (500, {}), None, (503, "<html>")]
    assert drain(peer, *failures, directory("a")) == ["a"]
    assert sleeps[0] == 42
    assert sleeps[1] < sleeps[2] < sleeps[3]


def test_once_gives_up_on_a_node_that_stays_down(peer):
    with pytest.raises(ClientError, match="answered 503"):
        drain(peer, *[(503, {})] * http_pages.ATTEMPTS_WHEN_ONCE)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((400, {"message": "bad\x1b[2J"}), r"400: 'bad\\x1b"),
        ((200, {"items": []}), "not a feed"),
        ((301, {}, ("Location", "/moved")), "/moved"),
    ],
)
def test_an_answer_that_retrying_cannot_mend_is_an_error(peer, answer, cause):
    with pytest.raises(ClientError, match=cause):
        drain(peer, answer)


def test_it_polls_a_node_that_does_not_know_wait(peer, sleeps):
    peer.answers += [notes(""), (400, {}), notes(""), notes("a")]
    assert next(follow(peer.url))["id"] == "a"
    assert ["wait" in asked for asked in peer.asked] == [False, True, False, False]
    assert sleeps[-1] == 7


def test_a_rebuilt_node_is_replayed_without_what_was_seen(peer, file):
    drain(peer, notes("ab"), state=file)
    rebuilt = notes("bxa", first_sequence=50)
    assert drain(peer, GONE, rebuilt, rebuilt, state=file) == ["x"]


def test_a_node_that_counts_from_one_is_replayed_whole(peer, file):
    drain(peer, notes("ab", base=0), state=file)
    assert drain(peer, GONE, *[notes("xb", base=0)] * 2, state=file) == ["x"]


def test_events_of_a_first_page_are_handled_even_if_they_have_expired_since(peer, file):
    peer.answers.append(directory("abc"))
    events = follow(f"{peer.url}/feed", state=file)
    assert [next(events)["id"] for _ in range(2)] == ["a", "b"]
    events.close()
    assert drain(peer, directory("d"), state=file) == ["b", "c", "d"]
    assert "cursor" in peer.asked[-1]


def test_a_released_state_with_no_cursor_goes_on_only_if_nothing_can_have_expired(peer, file):
    drain(peer, directory("a"), state=file)
    file.write_text(released := json.dumps(json.loads(file.read_text()) | {"cursor": ""}))
    with pytest.raises(ResyncNeeded, match="first page"):
        drain(peer, directory("d"), state=file)
    assert file.read_text() == released
    assert drain(peer, directory("ab"), state=file) == ["b"]


@pytest.mark.parametrize("cut", [b"", b'{"events": [{"id"'])
def test_a_page_that_is_cut_short_is_asked_for_again(peer, cut):
    assert drain(peer, (200, cut), directory("a")) == ["a"]


@pytest.mark.parametrize(
    "call", [lambda url: next(follow(url, once=True)), lambda url: resolve(url, "a.example")]
)
@pytest.mark.parametrize("login", ["ann:secret", "ann:#secret"])
def test_no_error_shows_a_password(peer, call, login):
    peer.answers += [(403, {})] * 2
    with pytest.raises(ClientError) as caught:
        call(peer.url.replace("//", f"//{login}@"))
    assert ("127.0.0.1" in str(caught.value), "secret" in str(caught.value)) == (True, False)


def test_a_proxy_that_cannot_be_used_is_named(peer, monkeypatch):
    for name in ("NO_PROXY", "no_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ALL_PROXY", peer.url.replace("http", "socks5"))
    with pytest.raises(ClientError, match=r"ALL_PROXY.*SOCKS"):
        next(follow(peer.url))


def test_a_replay_skips_more_history_than_the_state_remembers(peer, file, monkeypatch):
    monkeypatch.setattr(state, "MOST_SEEN", 20)
    ids = [str(n) for n in range(300)]
    drain(peer, notes(ids), state=file)
    assert len(json.loads(file.read_text())["seen"]) <= 20
    last = notes([*ids[290:297], "new"], first_sequence=291)
    assert drain(peer, GONE, notes(ids[:290], "290", more=True), last, last, state=file) == ["new"]
    assert peer.asked[-1]["since"] == "290"


def test_a_directory_follower_resyncs_at_first_and_on_410(peer, file):
    calls = []
    options = {"state": file, "on_resync": lambda: calls.append(len(peer.asked))}
    assert drain(peer, directory("a"), **options) == ["a"]
    assert drain(peer, GONE, directory("ab"), **options) == ["b"]
    assert calls == [1, 2]
    assert peer.asked[-1]["cursor"] == "head"


@pytest.mark.parametrize("has_hook", [False, True])
def test_after_a_410_a_snapshot_is_read_again_whole(peer, file, has_hook):
    calls = []
    hook = (lambda: calls.append(len(peer.asked))) if has_hook else None
    options = {"path": "/feed?cursor=snapshot", "state": file, "on_resync": hook}
    assert drain(peer, directory("ab"), **options) == ["a", "b"]
    with pytest.raises(ClientError, match="403"):
        drain(peer, GONE, (403, {}), **options)
    assert drain(peer, GONE, directory("bc"), **options) == ["b", "c"]
    assert [asked["cursor"] for asked in peer.asked] == ["snapshot", *["end", "snapshot"] * 2]
    assert calls == [1, 5] * has_hook


def test_whole_numbers_of_any_size_arrive_and_are_kept_exactly(peer, file):
    text = b'{"events": [{"id": "a", "n": [%s, 1%s]}], "next_cursor": "c", "has_more": false}'
    peer.answers += [(200, text % (b"18446744073709551617", b"0" * 5000)), directory("")]
    for _ in range(2):
        with closing(follow(peer.url, state=file)) as events:
            assert next(events)["n"] == [2**64 + 1, 10**5000]


@pytest.mark.parametrize(
    ("hook", "error"), [(None, ResyncNeeded), (lambda: 1 / 0, ZeroDivisionError)]
)
def test_without_a_successful_resync_the_state_stays(peer, file, hook, error):
    drain(peer, directory("a"), state=file)
    before = file.read_bytes()
    with pytest.raises(error):
        drain(peer, GONE, state=file, on_resync=hook)
    assert file.read_bytes() == before


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format": 1}', "\0\0\0\0"])
def test_a_damaged_state_is_an_error(peer, file, text):
    file.write_text(text)
    with pytest.raises(ClientError, match="damaged"):
        drain(peer, state=file)
    assert file.read_text() == text


def test_a_state_belongs_to_one_url_and_scope_however_it_was_saved(peer, file):
    drain(peer, notes("a"), path="/feed?topic=a&since=now", state=file)
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    for path in ("/feed?topic=b", "/feed", "/other?topic=a"):
        with pytest.raises(ClientError, match="Use another state file"):
            drain(peer, path=path, state=file)
    drain(peer, notes(""), path="/feed?limit=5&since=now&topic=a", state=file)
    assert peer.asked[-1] == {"topic": "a", "limit": "5", "since": "end"}


def test_two_followers_cannot_share_a_state(peer, file):
    peer.answers.append(notes("a"))
    next(first := follow(f"{peer.url}/feed", state=file))
    with pytest.raises(ClientError, match="Another follower"):
        drain(peer, state=file)
    first.close()
