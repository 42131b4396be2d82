"""Every model that a caller or a guest fills in, walked for a list, a map or a string that has no bound."""

import enum
import json
import types
import typing
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, ValidationError
from pydantic.fields import FieldInfo

from torpor import LimitError, bounds, plugins
from torpor.bounds import AtMost, RequestModel
from torpor.features.approvals import guest_asks
from torpor.features.idle import feature as idle
from torpor.records.spec import Env

FROM_GUESTS = [guest_asks._Asking, guest_asks._Ended, idle._Sleep]
# Any JSON is taken here, within the bound on a whole body. Add a field only if its use is linear.
ANY_JSON = {
    "Ask.action",  # its validator bounds it
    "SetEgress.egress[]",  # `Rule.parse` bounds it
    *("NewSandbox.mcp", "NewSandbox.iam", "EgressOptions.egress_proxy"),  # never looked into
}


def routed_models():
    """The bodies of all routes. Importing their modules also defines the models that are parsed by hand."""
    packages = ("routes.v1", "daemon.mounts", "e2b.control", "e2b.envd")
    modules = [module for package in packages for module in plugins.modules(f"torpor.{package}")]
    routes = [route for module in modules if hasattr(module, "router") for route in module.router.routes]
    return [param.field_info for route in routes for param in route.dependant.body_params]


def descendants(kind):
    for each in kind.__subclasses__():
        if each.__module__.startswith("torpor."):
            yield from (each, *descendants(each))


def flat(marks):
    for mark in marks:
        yield from mark.metadata if isinstance(mark, FieldInfo) else [mark]


def unbounded(kind, where, marks=()):
    origin, inner, marks = typing.get_origin(kind), typing.get_args(kind), list(flat(marks))
    if origin is Annotated:
        yield from unbounded(inner[0], where, [*inner[1:], *marks])
    elif origin in (typing.Union, types.UnionType):
        for each in inner:
            yield from unbounded(each, where, marks)
    elif origin in (list, dict, tuple):
        fixed = origin is tuple and ... not in inner
        if not fixed and not any(isinstance(mark, AtMost) for mark in marks):
            yield where  # `max_length` will not do: it comes after an error for each item
        for each in inner:
            yield from unbounded(each, f"{where}[]")
    elif isinstance(kind, type) and issubclass(kind, BaseModel):
        if kind.model_config.get("extra", "ignore") != "ignore" and not issubclass(kind, RequestModel):
            yield kind.__name__
        for name, field in kind.model_fields.items():
            owner = next(each for each in kind.__mro__ if name in vars(each).get("__annotations__", ()))
            yield from unbounded(field.annotation, f"{owner.__name__}.{name}", field.metadata)
    elif not (
        origin is Literal
        or kind in (int, float, bool, type(None))
        or (isinstance(kind, type) and issubclass(kind, enum.Enum))
        or any(isinstance(mark, AtMost) or getattr(mark, "max_length", None) for mark in marks)
    ):
        yield where


def test_every_list_map_and_string_of_a_request_has_a_bound():
    bodies = routed_models()
    found = {each for body in bodies for each in unbounded(body.annotation, "a body", body.metadata)}
    models = [*descendants(RequestModel), *FROM_GUESTS]
    found |= {each for model in models for each in unbounded(model, model.__name__)}
    assert len(bodies) > 40 and len(models) > 80
    assert found == ANY_JSON, "annotate each with `torpor.bounds.AtMost`"


def test_the_walk_finds_what_is_unbounded():
    class Inner(BaseModel, extra="forbid"):
        text: str | None

    class Outer(RequestModel):
        fine: Annotated[list[Annotated[str, Field(max_length=9)]], AtMost(9)]
        late: dict[int, int] = Field(max_length=9)
        keys: Annotated[dict[str, int], AtMost(9)]
        inner: Annotated[list[Inner], AtMost(9)]
        other: set[int]
        anything: Any

    expected = {"Outer.late", "Outer.keys[]", "Inner", "Inner.text", "Outer.other", "Outer.anything"}
    assert set(unbounded(Outer, "")) == expected


def test_many_wrong_items_cost_one_error():
    class Model(RequestModel):
        items: Annotated[list[int], AtMost(1000)] = []
        env: Env = {}

    for body in (
        {"items": ["x"] * 1000},
        {"items": ["x"] * 1001},
        {"env": dict.fromkeys(map(str, range(20_000)))},
    ):
        with pytest.raises(ValidationError) as caught:
            Model.model_validate(body)
        assert caught.value.error_count() == 1


TRICKY = st.text('"\\,[{x\u0122', max_size=12)
VALUES = st.recursive(TRICKY | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner))


def count(value):
    """The values inside it. An empty list or map counts as if it held one."""
    if not isinstance(value, list | dict):
        return 0
    return max(1, len(value)) + sum(map(count, value.values() if isinstance(value, dict) else value))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(VALUES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_values_are_counted_exactly_whatever_their_strings_hold(value, encoding):
    def body(padding):
        return json.dumps([value, *[0] * padding], ensure_ascii=False).encode(encoding)

    room = bounds.MAX_VALUES - count([value])
    bounds.check_value_count(body(room))
    with pytest.raises(LimitError):
        bounds.check_value_count(body(room + 1))
