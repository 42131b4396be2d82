"""For schemathesis: aim most requests at things that exist, and keep each one short and small."""

import os
import zlib

import schemathesis

EXISTING = {
    "sandbox": "fuzzed",
    "process": "done",
    "checkpoint": "point",
    "volume": "data",
    "approval": os.environ["APPROVAL"],
}
CHANGING = ("/pause", "/sleep", "/stop", "/rollback", "/approvals", "/egress", "/{sandbox}")
ENDLESS = ("/follow", "/watch")


@schemathesis.hook
def before_call(context, case, kwargs):
    path = case.operation.path
    for name, value in (case.path_parameters or {}).items():
        if name in EXISTING and zlib.crc32(repr((value, case.query, case.body)).encode()) % 5:
            moves = name == "sandbox" and path.endswith(CHANGING) and case.method != "GET"
            case.path_parameters[name] = "spare" if moves else EXISTING[name]
    if path.endswith(ENDLESS) or (path.endswith("/{sandbox}") and case.method == "DELETE"):
        place = case.path_parameters if "{sandbox}" in path else case.query
        place["sandbox"] = "nothing"
    if isinstance(body := case.body, dict):
        if "/exec" in path or path.endswith(("/code", "/processes", "/requests")):
            body["timeout"] = 1
            body.pop("service", None)
        if path.endswith("/fork") and isinstance(body.get("count"), int) and 1 < body["count"] <= 256:
            body["count"] = 1
        if path.endswith("/{sandbox}") or path == "/v1/sandboxes":
            for field in (
                ("name", "ttl", "cpus", "disk_mb") if case.method == "PATCH" else ("cpus", "disk_mb")
            ):
                if isinstance(body.get(field), str | int | float):
                    del body[field]


@schemathesis.check
def no_internal_error(context, response, case):
    assert response.status_code != 500, response.text
