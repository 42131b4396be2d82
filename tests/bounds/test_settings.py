"""Mistakes in the settings, and what is said about them."""

import importlib
import os
import traceback

import pytest
from pydantic import SecretStr
from support.waiting import refused

from torpor import InvalidError, Sandbox, config
from torpor.features.limits.settings import LimitSettings
from torpor.features.recovery.settings import RecoverySettings
from torpor.features.serving import ServerSettings
from torpor.sdk.client import connect
from torpor.settings import Section

importlib.import_module("torpor.daemon.server")  # which defines every section
FIELDS = {
    name: (kind, field) for kind in Section.__subclasses__() for name, field in kind.model_fields.items()
}
SECRETS = [
    *("api_key", "apikey", "webhook_url", "upstream_proxy"),
    *(name for name, (_, field) in FIELDS.items() if field.annotation == SecretStr | None),
]


@pytest.fixture
def write(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("TORPOR_") and "_TEST_" not in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "torpor").mkdir()
    return lambda text: config.config_file().write_bytes(text if isinstance(text, bytes) else text.encode())


def complaint(read=config.file_values):
    """With its causes, as a traceback would show it."""
    with refused("invalid_setting") as caught:
        read()
    assert str(caught.value).isprintable() and len(str(caught.value)) < 500
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("memory_reserve = 512M", "need quotes"),
        ("listen = 127.0.0.1:8420", "need quotes"),
        ("host_name = \u201ca\u201d", "straight quotes"),
        ('host_name = "a', "closing quote"),
        ("host_name = 'a", "closing quote"),
        ("pool_size: 2", "not a colon"),
        ("pool_size 2", "name = value"),
        ("pool size = 2", "underscores"),
        ("pool_size =", "value is missing"),
        ("pool_size = 2;", "may follow the value"),
        ("export TORPOR_POOL_SIZE=2", "no shell script"),
        ("; pool_size = 2", "begins with #"),
        ("archive_encrypt = True", "lower case"),
        ("price_gib_hour = 0,5", "no comma"),
        (r'home = "C:\Users\me"', "single quotes"),
        ('intercept_hosts = ["a.com", "b.com"', "write a list"),
        ("intercept_hosts = [a.com]", "write a list"),
        ("lease = 20", "set twice"),
        ("```toml", "Markdown"),
        ("[daemon", "no [heading]"),
    ],
)
def test_a_toml_error_quotes_the_line_and_names_the_cause(write, line, cause):
    for rest in ("", "\r\n\r\nautosave = 5\r\n"):
        write(f"# mine\r\nlease = 10\r\n{line}{rest}")
        said = complaint().splitlines()[-1]
        assert f"line 3, `{line}`" in said and cause in said


@pytest.mark.parametrize("name", SECRETS)
def test_a_secret_is_never_quoted(write, name):
    for form in (
        *(
            "{} = hunter",
            '{} = "hunter',
            "{}: hunter",
            "{} hunter",
            "; {} = hunter",
            "{} = \u201chunter\u201d",
        ),
        *(
            "export TORPOR_{}=hunter",
            '{} = "a\\hunter"',
            '{} = "a"hunter',
            "{} = 'a hunter",
            '{} = "a\0hunter"',
        ),
        *("lease = 5 {} = 'hunter'", '{0} = "hunter"\n{0} = "hunter"', '{} = """\nhunter\\q"""'),
        *("{} = 'a'\nhunter", "{} = 'a'\nhunter==", "{} = 'a'\nme:hunter@db", '{} = "hunter\\u0000"'),
        *(("{} hunter=2", "{} hunter: 2") if "_" in name else ()),
    ):
        write(form.format(name))
        assert "hunter" not in complaint(), form


def test_a_secret_in_the_wrong_place_is_not_quoted(write):
    for url in ("me:hunter@a.test", "htps://me:hunter@a.test", "torpor_hunter"):
        write(f'url = "{url}"')
        said = complaint(lambda: connect(blocking=True))
        assert "TORPOR_URL" in said and "hunter" not in said
    write('url = "https://me:hunter@a.test:8420"')
    assert connect(blocking=True).endpoint.url == "https://a.test:8420"
    write('tls_key = """\n-----BEGIN PRIVATE KEY-----\nhunter\n-----END PRIVATE KEY-----"""')
    said = complaint(ServerSettings.load)
    assert "give the path" in said and "hunter" not in said


def test_a_nul_is_refused_in_every_setting(write):
    for name, (kind, _) in FIELDS.items():
        for value in ('"a\\u0000"', '["a\\u0000"]'):
            write(f"{name} = {value}")
            assert f"{name!r} in {config.config_file()} holds a NUL" in complaint(kind.load)
    write('home = "a\\u0000"')
    assert "NUL" in complaint(Sandbox.list)
    write('home = "a\0"')
    assert 'line 1, `home = "a\\x00"`: it holds an invisible character' in complaint()


def test_other_files_and_paths_that_cannot_be_used(write):
    write('lease = 5\nhost_name = "caf\xe9"'.encode("latin-1"))
    assert "line 2 is not UTF-8" in complaint()
    write('[torpor]\nurl = "https://a.test"')
    assert "no [heading]" in complaint()
    write('home = "~nobody-at-all/a"\ntls_cert = "~nobody-at-all/a"')
    assert "unknown user" in complaint(config.home) and "unknown user" in complaint(ServerSettings.load)


@pytest.mark.parametrize(
    "value", ["true", "1.5", "nan", "[1]", "[{a = 1}]", "1979-05-27", '"~nobody-at-all"']
)
def test_a_value_of_any_type_is_taken_or_refused_by_name(write, value):
    for name, (kind, field) in FIELDS.items():
        write(f"{name} = {value}")
        try:
            kind.load()
        except InvalidError as error:
            assert error.code == "invalid_setting" and name.upper() in str(error)
        else:
            assert value != "true" or "bool" in str(field.annotation), name


def test_an_empty_value_is_unset(write):
    write('memory_reserve = ""')
    assert LimitSettings.load().memory_reserve == 256 << 20


def test_a_size_needs_its_unit(write, monkeypatch):
    assert (LimitSettings.load().memory_reserve, RecoverySettings.load().recovery_journal_size) == (
        256 << 20,
        16 << 20,
    )
    for text, size in (('"512M"', 512 << 20), ('"512B"', 512), ("0", 0)):
        write(f"memory_reserve = {text}")
        assert LimitSettings.load().memory_reserve == size
    for text in ("memory_reserve = 512", 'memory_reserve = "512"', "memory_budget = 512"):
        write(text)
        assert "write 512M for MiB" in complaint(LimitSettings.load)
    write("")
    monkeypatch.setenv("TORPOR_MEMORY_BUDGET", "512")
    assert "TORPOR_MEMORY_BUDGET" in complaint(LimitSettings.load)


def test_a_flag_takes_no_bare_number_for_bytes(home):
    for arguments in (("logs", "any", "--last", "512"), ("quota", "set", "--stored", "512")):
        assert "write 512M for MiB" in home.cli(*arguments, check=False).stderr
    assert home.json("volume", "create", "bare-size", "--size", "512")["size_mb"] == 512
    home.cli("volume", "rm", "bare-size")
