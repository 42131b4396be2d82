"""The variables that lead programs to the proxy and to the certificates that they should trust."""

from __future__ import annotations

PROXY_PORT = 15080
FOLDER = "/.torpor/state/network"
BUNDLE = f"{FOLDER}/ca-bundle.pem"  # the image's authorities, the host's own and Torpor's
ADDED = f"{FOLDER}/ca-added.pem"  # the same without the image's, for programs that bring a list
APT_CONFIG = f"{FOLDER}/apt.conf"

_PROXY = f"http://127.0.0.1:{PROXY_PORT}"
_BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"),
    *("AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "DENO_CERT", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"),
)


def variables(hostname: str) -> dict[str, str]:
    own = f"localhost,127.0.0.1,::1,0.0.0.0,.localhost,{hostname}"
    proxies = {"HTTP_PROXY": _PROXY, "HTTPS_PROXY": _PROXY, "NO_PROXY": own}
    return {
        **proxies,
        **{name.lower(): value for name, value in proxies.items()},
        **dict.fromkeys(_BUNDLE_VARIABLES, BUNDLE),
        "NODE_USE_ENV_PROXY": "1",
        "NODE_EXTRA_CA_CERTS": ADDED,
        "APT_CONFIG": APT_CONFIG,
    }
