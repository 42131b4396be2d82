import base64
import contextlib
import hashlib
import os
import sqlite3

import pytest
from egress.servers import BLOCK, Web
from network.setting import ALLOWED, curl, read_until
from support.waiting import refused

from torpor import Sandbox, Secret
from torpor.network.authority import Authority


@pytest.fixture
def value(home):
    Secret.set("api", value := f"real-{os.urandom(16).hex()}", hosts=["api.test"], env="API_KEY")
    return value


@pytest.fixture
def sandbox(value):
    return Sandbox.create(egress=ALLOWED, secrets=["api"])


def sent(web, header="Authorization"):
    return web.seen[-1].headers[header]


@pytest.mark.parametrize("options", ["", "--noproxy '*'"])
def test_the_value_goes_to_its_hosts_and_no_other(sandbox, web, value, options):
    placeholder = sandbox.exec("printf %s $API_KEY").stdout
    assert placeholder == Secret.get("api").placeholder
    url = web.url(f"/redirect?to={web.url(host='other.test')}")
    command = f"curl -sS {options} --location-trusted -H \"Authorization: Bearer $API_KEY\" '{url}'"
    assert sandbox.exec(command).stdout == "hello"
    assert [each.headers["Authorization"] for each in web.seen] == [
        f"Bearer {value}",
        f"Bearer {placeholder}",
    ]


def test_an_update_gives_and_takes_a_secret_at_once(value, web):
    sandbox = Sandbox.create(egress=ALLOWED)
    with refused("secret_not_found"):
        sandbox.update(secrets=["api", "missing"])
    for secrets, header in (([Secret.get("api")], f"Bearer {value}"), ([], None)):
        assert sandbox.update(secrets=secrets).applied == ["secrets"]
        curl(sandbox, web.url())
        assert sent(web) == header and bool(sandbox.exec("printf %s $API_KEY").stdout) == bool(secrets)


def test_only_a_secrets_hosts_are_intercepted_and_they_are_verified(sandbox, web):
    def issuer(host):
        return curl(sandbox, "-w", "%{certs}", web.url(host=host)).stdout.split("Issuer:")[1].split("\n")[0]

    assert issuer("api.test") != issuer("other.test")
    with Web(Authority(b"nobody trusts this one")) as impostor:
        assert "not trusted" in curl(sandbox, "-k", impostor.url()).stdout
        assert not impostor.seen


def test_custom_headers_and_basic_auth(home, web):
    Secret.set("key", "\ufeffthe-key\r\n", hosts=["https://API.test/"], header="X-Api-Key")
    Secret.set("git", "the-token", hosts=["git.test"], basic_user="x-access-token")
    sandbox = Sandbox.create(egress=ALLOWED, secrets=["key", Secret.get("git")])
    curl(sandbox, web.url())
    assert (sent(web, "X-Api-Key"), sent(web)) == ("the-key", None)
    sandbox.request("GET", web.url(host="git.test"), blocking=False)
    assert base64.b64decode(sent(web).removeprefix("Basic ")) == b"x-access-token:the-token"
    curl(Sandbox.create(egress=ALLOWED), web.url())
    assert sent(web, "X-Api-Key") is None


def test_a_rotation_and_a_deletion_reach_resting_sandboxes_and_forks(sandbox, web):
    sandbox.pause(tier="disk")
    Secret.set("api", "rotated")
    (fork,) = sandbox.fork()
    sandbox.resume()
    for each in (sandbox, fork):
        curl(each, web.url())
        assert sent(web) == "Bearer rotated"
    Secret.delete("api")
    assert curl(sandbox.fork()[0], web.url()).stdout == "hello"
    assert sent(web) is None
    assert sandbox.exec("printenv API_KEY").exit_code == 1


def test_bodies_and_events_pass_unchanged_and_unbuffered(sandbox, web):
    got = sandbox.exec(f"curl -sS '{web.url('/blocks?count=24')}' | tee big | sha256sum").stdout.split()[0]
    assert got == hashlib.sha256(BLOCK * 24).hexdigest()
    assert curl(sandbox, "--data-binary", "@big", web.url("/digest")).stdout == got
    assert sent(web, "Content-Length") == str(24 * len(BLOCK))
    stream = sandbox.spawn(["curl", "-sSN", web.url("/events")])
    read_until(stream, b"data: 1\n\n")
    web.proceed.release()
    assert stream.wait(60).stdout == "data: 1\n\ndata: 2\n\n"


def test_the_value_is_nowhere_in_the_guest_its_checkpoints_or_the_home(home, sandbox, web, value):
    witness = f"witness-{os.urandom(16).hex()}"
    url = web.url(f"/redirect?to={web.url('/?leak=TOKEN', 'other.test')}")
    keeper = f"import urllib.request as u; kept = u.urlopen({url!r}), input(); print('ok'); input()"
    process = sandbox.spawn(["python3", "-u", "-c", keeper])
    process.write(witness + "\n")
    read_until(process, b"ok")
    sandbox.exec(["torpor", "request", "-i", "-o", "reply", url], check=True)
    sandbox.request("GET", url, idempotency_key="kept")
    assert sent(web) == f"Bearer {value}"
    sandbox.checkpoint(memory=False)
    sandbox.pause(tier="disk")  # all of the guest's memory is in a file now
    files = [path for path in home.path.rglob("*") if path.is_file() and "artifacts" not in path.parts]
    found = {text for path in files for text in (value, witness) if text.encode() in path.read_bytes()}
    assert found == {witness}
    assert (
        value
        not in repr([vars(event) for event in sandbox.events()]) + home.cli("secret", "list", "--json").stdout
    )


def test_an_echoed_value_reaches_no_guest_caller_or_journal(home, web, value):
    sandbox = Sandbox.create(egress=ALLOWED, secrets=["api"], recover=True)
    expected = f"bad token: Bearer {Secret.get('api').placeholder}\n"
    for options in ([], ["--noproxy", "*"]):
        for path in ("/echo", "/echo?gzip=1"):
            assert curl(sandbox, "--compressed", *options, web.url(path)).stdout == expected
    assert sandbox.exec(["torpor", "request", web.url("/echo")]).stdout == expected
    reply = sandbox.request("POST", web.url("/echo"), idempotency_key=f"echo-{sandbox.id}")
    assert reply.content == expected.encode()
    assert sent(web) == f"Bearer {value}"
    stored = b"".join(path.read_bytes() for path in home.path.glob("records.db*"))
    assert expected.encode() in stored
    assert value.encode() not in stored + home.log().encode()


def test_a_value_cannot_be_pointed_at_other_hosts_without_the_key(home, sandbox, web):
    with contextlib.closing(sqlite3.connect(home.path / "records.db")) as records, records:
        records.execute("""UPDATE secrets SET hosts = '["other.test"]' WHERE name = 'api'""")
    assert "set it again" in curl(sandbox, web.url(host="other.test")).stdout
    assert not web.seen
    assert curl(sandbox, web.url(host="pkg.test")).stdout == "hello"


@pytest.mark.parametrize(
    ("code", "change"),
    [
        ("invalid_secret", {"value": "private\r\nX-Evil: 1"}),
        ("invalid_secret", {"value": ""}),
        ("secret_too_large", {"value": "private" * 3000}),
        ("invalid_secret", {"hosts": []}),
        ("invalid_secret", {"hosts": ["*"]}),
        ("invalid_rule", {"hosts": ["a b"]}),
        ("invalid_secret", {"header": "Host"}),
        ("invalid_secret", {"header": "X: y"}),
        ("invalid_secret", {"basic_user": "a:b"}),
        ("invalid_secret", {"env": "HTTPS_PROXY"}),
        ("invalid_name", {"name": "a b"}),
        ("secret_not_found", {"hosts": None}),
    ],
)
def test_a_bad_secret_is_refused_without_quoting_its_value(home, code, change):
    with refused(code) as caught:
        Secret.set(**{"name": "bad", "value": "private", "hosts": ["api.test"], **change})
    assert "private" not in str(caught.value)
    with refused("secret_not_found"):
        Sandbox.create(secrets=["bad"])


def test_the_command_line(home, web):
    home.cli("secret", "set", "typed", "--host", "api.test", "--env", "TYPED", input="from-stdin\r\n")
    assert "TYPED" in home.cli("secret", "list").stdout
    made = home.json("create", "--secret", "typed", "--egress", "api.test", "--egress", "127.0.0.1")
    curl(Sandbox.get(made["id"]), web.url())
    assert sent(web) == "Bearer from-stdin"
    home.cli("secret", "rm", "typed")
    assert "typed" not in [each["name"] for each in home.json("secret", "ls")]
