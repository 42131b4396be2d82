"""The HTTP API. A route parses, authorises, calls the core and formats the reply.

`app` assembles the routers in `v1`, and `access` authenticates. `common`, `streaming` and `head_limits` bound
and stream requests. `views` and `redaction` shape replies, and `schema_names` keeps OpenAPI's names stable.
`ingress` shares the TCP port with listeners.
"""
