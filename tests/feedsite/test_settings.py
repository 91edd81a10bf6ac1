import runpy
import stat

import pytest
from django.core.exceptions import ImproperlyConfigured


@pytest.fixture
def load(monkeypatch, tmp_path):
    def load(**variables):
        monkeypatch.delenv("DATABASE_URL", raising=False)
        for name, value in {"FEEDSITE_DATA_DIR": tmp_path / "data", **variables}.items():
            monkeypatch.setenv(name, str(value))
        return runpy.run_path("feedsite/settings.py")

    return load


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("FEEDSITE_DATA_DIR", "/dev/null/data"),
        ("DATABASE_URL", "mysql://user:hunter2@host/name"),
        ("DATABASE_URL", "postgresql://user:hunter2@host:port/name"),
        ("DATABASE_URL", "postgresql://host"),
        ("REDIS_URL", "localhost:6379"),
        ("REDIS_URL", "redis://user:hunter2"),
        ("REDIS_URL", "redis://:hunter2#x@host"),
        ("REDIS_URL", "redis://:hunter2@host:99999"),
        ("REDIS_URL", "redis://:hunter2@host?ssl=true"),
        ("FEEDSITE_URL", "example.org"),
        ("FEEDSITE_URL", "https://example.org/?a=b"),
        ("FEEDSITE_URL", "https://example.org:99999"),
        ("FEEDSITE_TRUSTED_PROXIES", "10.0.0.0/8, proxy"),
        ("FEEDSITE_ENVIRONMENT", "staging"),
        *[("FEEDSITE_RETENTION_DAYS", days) for days in ("0", "-1", "nan", "inf", "week")],
        ("FEEDSITE_DNS_RESOLVER", "dns.example"),
        ("FEEDSITE_RATE_LIMITS", "no"),
        ("FEEDSITE_REGISTRATION", "invite"),
        ("FEEDSITE_REGISTRATON", "closed"),
        ("FEEDSITE_DATABASE_URL", "postgresql://host/name"),
        ("FEEDSITE_LIMIT_READS", "600"),
        ("FEEDSITE_WAITERS_PER_PROCESS", "0"),
    ],
)
def test_a_bad_value_names_its_variable_and_no_password(load, name, value):
    with pytest.raises(ImproperlyConfigured, match=name) as caught:
        load(**{name: value})
    assert "hunter2" not in str(caught.value)


def test_values_as_people_type_them(load):
    settings = load(
        FEEDSITE_URL=" HTTPS://Example.org/Feeds/\r",
        FEEDSITE_RATE_LIMITS="OFF",
        FEEDSITE_RETENTION_DAYS="0.5",
        FEEDSITE_REGISTRATION="",
        FEEDSITE_PORT="tcp://feedsite:80",
    )
    assert settings["FEEDSITE_URL"] == "https://example.org/Feeds"
    assert settings["RATELIMIT_ENABLE"] is False
    assert settings["DIRECTORY_RETENTION"].total_seconds() == 12 * 3600
    assert settings["NOTES_OPEN_REGISTRATION"] is True


def test_the_data_folder_is_private_and_the_secret_lasts(load):
    settings = load()
    assert load()["SECRET_KEY"] == settings["SECRET_KEY"]
    for path in [settings["DATA_DIR"], *settings["DATA_DIR"].iterdir()]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_the_command_stops_with_one_line(make_node):
    done = make_node(database_url=None, FEEDSITE_ENVIRONMENT="staging").run("serve", check=False)
    assert done.returncode == 1
    assert done.stderr == "FEEDSITE_ENVIRONMENT is not valid: use production or test.\n"


def test_a_damaged_database_and_a_missing_argument_are_one_line_too(make_node):
    node = make_node(database_url=None)
    missing = node.run("directory", "activate", check=False)
    node.sqlite_file.write_bytes(b"not SQLite" * 1000)
    damaged = node.run("verify_feed", check=False)
    for done, cause in [(missing, "BINDING_ID"), (damaged, str(node.sqlite_file))]:
        assert (done.returncode, done.stderr.count("\n"), cause in done.stderr) == (1, 1, True)
