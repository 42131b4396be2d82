"""The host's own proxy, mirrors and certificate authorities."""

import base64
from pathlib import Path

import certifi
import httpx
import pytest
from egress.rig import TORPOR_CA, VALUE, Rig
from egress.servers import WEB_CA, CompanyProxy

from torpor.errors import InvalidError
from torpor.network.host_proxy import HostProxy
from torpor.network.rules import Policy, Target
from torpor.network.trust import Trust
from torpor.toolchain.mirror import Mirror


@pytest.fixture
def company():
    with CompanyProxy(base64.b64encode(b"me:p@ss")) as proxy:
        yield proxy


def behind(company, etc, login="me:p%40ss"):
    url = f"http://{login}@127.0.0.1:{company.port}"
    return Rig(HostProxy.of_host({"HTTP_PROXY": url, "https_proxy": url}, None, [], etc))


async def test_the_hosts_proxy_is_used_under_the_rules(company, web, tmp_path):
    async with behind(company, tmp_path) as rig:
        del rig.names["api.test"]  # only the proxy can resolve it
        await rig.allow("api.test", "other.test")
        assert (await rig.get(web.url())).text == (await rig.get(web.url(scheme="http"))).text == "hello"
        rig.add_secret()
        await rig.get(web.url())
        await rig.get(web.url(scheme="http"))
        for denied in ("unlisted.test", "other.test", "127.0.0.1"):
            assert (await rig.get(web.url(host=denied, scheme="http"))).status_code == 403
        await rig.outbound.apply(Policy())
        assert (await rig.get(f"http://127.0.0.1:{company.port}/")).status_code == 403
    assert company.seen == [f"CONNECT api.test:{web.port}", f"GET {web.url(scheme='http')}"] * 2
    assert [seen.headers["Authorization"] for seen in web.seen] == [None, None, f"Bearer {VALUE}", None]
    assert web.seen[2].headers["Proxy-Authorization"] is None


async def test_the_proxys_refusal_is_passed_on(company, web, tmp_path):
    async with behind(company, tmp_path, "me:wrong") as rig:
        del rig.names["api.test"]
        with pytest.raises(httpx.ProxyError, match="the host's proxy answered 407"):
            await rig.get(web.url())


def test_no_proxy_and_unusable_proxies(tmp_path):
    environ = {"ALL_PROXY": "proxy.test:3128", "NO_PROXY": ".a.test, b.test:80,10.0.0.0/8,<junk>"}
    upstream = HostProxy.of_host(environ, None, [], tmp_path)
    hosts = ["a.test:1", "x.a.test:1", "b.test:80", "10.0.0.1:1", "localhost:1", "b.test:81", "xa.test:1"]
    assert [host for host in hosts if upstream.proxy_for(Target.parse(host), plain_http=False)] == hosts[-2:]
    socks = {"ALL_PROXY": "socks5://me:hunter2@proxy.test"}
    with pytest.raises(InvalidError, match="ALL_PROXY") as caught:
        HostProxy.of_host(socks, None, [], tmp_path)
    assert "hunter2" not in caught.value.message
    assert HostProxy.of_host(socks, "none", [], tmp_path).https_proxy is None


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_mirrors_are_read_from_the_hosts_files(tmp_path, saved):
    files = {
        "pip.conf": "[global]\nindex_url = http://me:pw@localhost:3141/simple\n"
        "extra-index-url =\n file:///w\n https://b.test/s\n",
        ".npmrc": "; registry=https://old.test\nregistry = https://npm.test/\n",
        "apt/sources.list": "deb [arch=amd64] http://apt.test/debian x main\n# deb http://off.test/ x main\n",
        "apt/sources.list.d/a.sources": "Types: deb\nURIs: https://apt2.test:8443/d\n",
        "apt/apt.conf.d/01proxy": 'Acquire::http::Proxy "http://cache.test:3142";\n',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(saved(text))
    upstream = HostProxy.of_host({"HOME": str(tmp_path)}, None, ["https://more.test"], tmp_path)
    defaults = HostProxy.of_host({}, None, [], tmp_path / "empty").mirrors
    assert {Target("pypi.org", 443), Target("deb.debian.org", 80)} <= defaults
    assert set(map(str, upstream.mirrors - defaults)) == {
        *("localhost:3141", "host.torpor.internal:3141", "b.test:443", "npm.test:443"),
        *("apt.test:80", "apt2.test:8443", "more.test:443"),
    }
    assert upstream.guest_env["PIP_INDEX_URL"] == "http://host.torpor.internal:3141/simple"
    assert upstream.guest_env["PIP_TRUSTED_HOST"] == "host.torpor.internal:3141"
    assert upstream.guest_env["PIP_EXTRA_INDEX_URL"] == "https://b.test/s"
    assert upstream.guest_env["NPM_CONFIG_REGISTRY"] == "https://npm.test/"
    assert upstream.proxy_for(Target("apt.test", 80), plain_http=True).target == Target("cache.test", 3142)
    assert upstream.proxy_for(Target("b.test", 80), plain_http=True) is None


def test_only_whole_certificates_are_taken_from_the_hosts_bundle(tmp_path):
    damaged = TORPOR_CA.certificate[:100] + TORPOR_CA.certificate[165:]
    (tmp_path / "ca.pem").write_bytes(
        (damaged + WEB_CA.certificate + WEB_CA.issue("a.test")).replace(b"\n", b"\r\n")
    )
    trust = Trust.of_host({"SSL_CERT_FILE": str(tmp_path / "ca.pem"), "PIP_CERT": "/nonexistent"})
    assert WEB_CA.certificate.decode() in trust.private
    assert "PRIVATE KEY" not in trust.private
    assert trust.context.cert_store_stats()["x509"] == (trust.public + trust.private).count("BEGIN") > 50


async def test_the_hosts_debian_mirror_stands_in_for_the_archive(web):
    mirror = Mirror(web.url("/main"), web.url("/fixes", scheme="http"))
    async with Rig(HostProxy(debian_mirror=lambda: mirror)) as rig:
        assert (await rig.get("http://deb.debian.org/debian/dists/x")).status_code == 403
        await rig.allow("deb.debian.org")
        await rig.get("http://deb.debian.org/debian/dists/x")
        request = b"GET /debian-security/pool/g%2b%2b.deb HTTP/1.0\r\n\r\n"
        await rig.raw(request, rig.listen(Target("deb.debian.org", 80)))
        assert (await rig.get("http://deb.debian.org/debian/pool/%2e%2e/%2e%2e/x")).status_code == 502
    assert [seen.path for seen in web.seen] == ["/main/dists/x", "/fixes/pool/g%2b%2b.deb"]
    assert web.seen[0].headers["Host"] == f"api.test:{web.port}"


def test_an_authority_that_was_appended_to_certifi_is_still_private(tmp_path, monkeypatch):
    (bundle := tmp_path / "cacert.pem").write_bytes(Path(certifi.where()).read_bytes() + WEB_CA.certificate)
    monkeypatch.setattr(certifi, "where", lambda: str(bundle))
    trust = Trust.of_host({"SSL_CERT_FILE": str(bundle)})
    assert WEB_CA.certificate.decode() in trust.private and trust.public.count("BEGIN") > 100
