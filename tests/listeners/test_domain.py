"""`--listener-domain`. Clients dial loopback and name the listener in TLS and in Host."""

import socket
import ssl
from urllib.parse import urlsplit

from support.serving import serve
from support.sites import PORT, serving, websocket


def test_listeners_share_the_servers_port_under_a_wildcard_name(new_home):
    with serve(new_home(), "--tls-self-signed", "--listener-domain", "Boxes.test") as server:
        sandbox, web = serving()
        port, name = urlsplit(server.url).port, f"{PORT}-{sandbox.id}.boxes.test"
        assert web.url == f"https://{name}:{port}"
        sandbox.sleep()
        with server.http() as visitor:

            def get(path, **headers):
                headers["Host"] = f"{name}:{port}"
                return visitor.get(path, headers=headers, extensions={"sni_hostname": name})

            assert get("/v1/daemon").status_code == 401
            assert get("/v1/daemon", **web.headers).json()["target"] == "/v1/daemon"
            cookie = get("/?" + urlsplit(web.link()).query).headers["set-cookie"]
            assert cookie.startswith("__Host-") and cookie.endswith("; Secure")
            mine = {"Cookie": cookie.partition(";")[0]}
            assert get("/", **mine).status_code == 200
            sibling = {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"}
            assert get("/", **mine, **sibling).status_code == 403
        trust = ssl.create_default_context(cafile=server.ca_file)
        with websocket(web, sock=socket.create_connection(("127.0.0.1", port)), ssl=trust) as connection:
            connection.send("hello")
            assert connection.recv(60) == "1 hello"
        with server.acting_as(server.key("reviewer")):
            (seen,) = type(sandbox).get(sandbox.id).listeners()
            assert (seen.url, seen.token) == (web.url, None)
