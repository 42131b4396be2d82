"""The console's sessions, as the server sees them."""

import httpx
import pytest
from support.serving import serve


def open_session(server, signer):
    code = signer.post("/v1/console/sign-in").json()["code"]
    return server.http().post("/console/session", json={"code": code}).json()["key"]


def test_signing_out_ends_that_session_and_its_streams_for_good(new_home):
    home = new_home()
    with serve(home) as server:
        key = server.key("reviewer")
        ended = [open_session(server, each) for each in (server.local, server.http(key))]
        kept = open_session(server, server.http(key))
        for session in map(server.http, ended):
            assert session.post("/v1/console/sign-in").status_code == 403  # that one would outlive it
            with session.stream("GET", "/v1/events/follow") as stream:
                assert session.post("/v1/console/sign-out").status_code == 204
                with pytest.raises(httpx.RemoteProtocolError):
                    stream.read()
            assert session.get("/v1/whoami").status_code == 401
        for other in (server.local, server.http(key)):
            assert other.post("/v1/console/sign-out").json()["error"]["code"] == "not_a_session"
        home.kill_daemon()
    with serve(home) as server:
        statuses = [server.http(each).get("/v1/whoami").status_code for each in (*ended, kept, key)]
        assert statuses == [401, 401, 200, 200]
