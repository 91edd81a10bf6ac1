import io
import json

import pytest
from django.core.management import CommandError, call_command

from changes.models import Event
from tests.directory.making import active, bundle, published, verified
from tests.support.api import get

pytestmark = pytest.mark.django_db


def directory(*arguments):
    out = io.StringIO()
    call_command("directory", *map(str, arguments), stdout=out)
    return json.loads(out.getvalue())


def test_the_whole_lifecycle(zone, tmp_path, monkeypatch):
    (file := tmp_path / "bundle.json").write_bytes(bundle())
    org, partner = (directory("add-org", name)["id"] for name in ("One", "Two"))
    claim = directory("claim", org, "Example.COM.")
    assert claim["txt_name"] == "_feedsite-challenge.example.com"
    zone.records[claim["txt_name"]] = ("TXT", claim["txt_value"])
    assert directory("verify", claim["id"])["verified_by"] == "dns"
    assert directory("recheck")["present"] == [claim["id"]]
    delegation = directory("delegate", claim["id"], "pay.example.com", partner)["id"]
    binding = directory("bind", partner, "spiffe://A.pay.example.com", file)["id"]
    assert directory("activate", binding)["binding_version"] == 1
    assert directory("set-bundle", binding, file)["binding_version"] == 1
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(bundle())))
    assert directory("set-bundle", binding, "-")["binding_version"] == 2
    assert directory("suspend", binding)["state"] == "suspended"
    for record in (binding, delegation, claim["id"]):
        assert directory("revoke", record).items() < directory("show", record).items()

    name = "a.pay.example.com"
    [found] = directory("find", name.upper())["records"]
    assert found.items() < directory("show", binding).items()
    assert published() == [
        ("claim.verified", "example.com"),
        ("delegation.granted", "pay.example.com"),
        *[(f"binding.{verb}", name) for verb in ("activated", "updated", "suspended", "revoked")],
        ("delegation.revoked", "pay.example.com"),
        ("claim.revoked", "example.com"),
    ]


def test_a_saved_copy_of_the_served_bundle_is_warned_of_and_its_sequence_can_be_reset(
    tmp_path, capsys
):
    binding, file = active(verified("example.com")).pk, tmp_path / "bundle.json"
    file.write_bytes((saved := get("/v1/bundles/example.com")).content)
    directory("set-bundle", binding, file)
    high = saved.json()["spiffe_sequence"]
    assert f"Warning: Its spiffe_sequence jumps from 0 to {high}" in capsys.readouterr().err

    file.write_bytes(bundle(spiffe_sequence=3))
    for extra, cause in [([], "can reset"), (["--reset-sequence", " "], "must not be empty")]:
        with pytest.raises(CommandError, match=cause):
            directory("set-bundle", binding, file, *extra)
    directory("set-bundle", binding, file, "--reset-sequence", "It was a saved copy.")
    reset, replaced = directory("show", binding)["history"][-2:]
    assert (reset["detail"], reset["reason"]) == (f"From {high} to 3.", "It was a saved copy.")
    assert (reset["change"], replaced["change"]) == ("sequence reset", "bundle set")
    assert get("/v1/bundles/example.com").json()["spiffe_sequence"] > high


def test_a_reset_with_the_present_bundle_adds_no_event(tmp_path):
    binding, file = active(verified("example.com")).pk, tmp_path / "bundle.json"
    for data in (bundle(spiffe_sequence=9), bundle()):
        file.write_bytes(data)
        directory("set-bundle", binding, file)
    before = published()
    directory("set-bundle", binding, file, "--reset-sequence", "A new server.")
    assert published() == before
    file.write_bytes(bundle(spiffe_sequence=1))
    assert directory("set-bundle", binding, file)["binding_version"] == 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["add-org", " "], "empty"),
        (["add-org", "a\x1b[2J"], "control character"),
        (["add-org", "\udcff"], "not UTF-8"),
        (["claim", "org_none", "example.org"], "no organization"),
        (["claim", "\udcff\n", "example.org"], "no organization"),
        *[(["claim", "{org}", name], "public suffix") for name in ("com", "co.uk", "github.io")],
        (["claim", "{org}", "*.example.org"], "'*' is not"),
        (["claim", "{org}", "example.org:443"], "':' is not"),
        (["claim", "{org}", "spiffe://example.org/path"], "'/' is not"),
        (["claim", "{org}", "a..example.org"], "empty label"),
        (["claim", "{org}", "\u212a.example.org"], "xn--"),
        (["claim", "{org}", "a." * 128 + "org"], "255"),
        (["verify", "{claim}", "--by-operator", "again"], "it is verified"),
        (["verify", "{claim}", "--by-operator", ""], "reason must not be empty"),
        (["delegate", "{claim}", "notexample.com", "{org}"], "not a subdomain"),
        (["delegate", "{claim}", "example.com", "{org}"], "not a subdomain"),
        (["bind", "{org}", "example.com", "/no/such\nfile"], "No such file"),
        (["set-bundle", "{binding}", __file__], "not JSON"),
        (["activate", "{binding}"], "it is active"),
        (["suspend", "{claim}"], "no binding"),
        (["revoke", "{org}"], "Only a claim"),
        (["revoke", "example.com"], "not a directory id"),
    ],
)
def test_bad_input_gives_one_line_and_changes_nothing(arguments, cause):
    claim = verified("example.com")
    ids = {"org": claim.organization_id, "claim": claim.pk, "binding": active(claim).pk}
    before = Event.objects.count()
    with pytest.raises(CommandError) as caught:
        directory(*(argument.format(**ids) for argument in arguments))
    assert cause in str(caught.value)
    assert str(caught.value).isprintable()
    assert Event.objects.count() == before
