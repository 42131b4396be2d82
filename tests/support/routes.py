"""Every HTTP route of the native API and of E2B's, and the least request that each accepts."""

import re
import warnings

from fastapi import FastAPI

from torpor import plugins
from torpor.routes.app import build_app


def _routes(document, tag=""):
    schemas = document["components"]["schemas"]
    return {
        f"{tag}{method.upper()} {path.removeprefix('/v1')}": operation
        | {"method": method.upper(), "path": path, "schemas": schemas}
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }


def _e2b_document():
    app = FastAPI()
    for module in plugins.modules("torpor.e2b.control"):
        app.include_router(module.router)
    with warnings.catch_warnings(action="ignore"):  # some handlers have two paths, and so repeat their ids
        return app.openapi()


DOCUMENT = build_app(None).openapi()
ROUTES = _routes(DOCUMENT)
WITH_E2B = ROUTES | _routes(_e2b_document(), "E2B ")


def fits(pattern, route):
    return re.fullmatch(pattern, route) is not None


def roles_of(route):
    return {role for entry in WITH_E2B[route].get("security", []) for role in entry["key"]}


def sample(schema, schemas):
    """The least that a schema accepts."""
    if "$ref" in schema:
        return sample(schemas[schema["$ref"].rpartition("/")[2]], schemas)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return sample(options[0], schemas)
    if "enum" in schema:
        return schema["enum"][0]
    if schema.get("type") == "object":
        return {name: sample(schema["properties"][name], schemas) for name in schema.get("required", [])}
    if schema.get("type") == "array":
        return [sample(schema["items"], schemas)] * schema.get("minItems", 0)
    return {"integer": 9, "number": 9, "boolean": False}.get(schema.get("type"), "x")


def kind_of(route):
    """The first word of its path, after any version."""
    return re.search(r" (?:/v\d)?/([\w-]+)", route)[1]


def call(client, route, things, *, valid=True, **query):
    """The status and, unless it is a stream that has begun, the body."""
    operation = WITH_E2B[route]
    path = re.sub(r"\{\w+\}", things.get(kind_of(route), "0" * 64), operation["path"], count=1)
    path = re.sub(r"\{\w+\}", "9", path)
    for parameter in operation.get("parameters", []):
        if parameter["in"] == "query" and parameter["required"]:
            query[parameter["name"]] = sample(parameter["schema"], operation["schemas"])
    content = operation.get("requestBody", {}).get("content", {}).get("application/json")
    body = content and (sample(content["schema"], operation["schemas"]) if valid else 0)
    with client.stream(operation["method"], path, params=query, json=body) as reply:
        return reply.status_code, "" if path.endswith("/follow") else reply.read().decode(errors="replace")
