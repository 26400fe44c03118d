"""Tools as functions, classes and schemas describe them, and those that are refused."""

from contextlib import suppress
from functools import partial

import jsonschema
import pytest
from assistants import babbling, saying
from hypothesis import given
from hypothesis import strategies as st
from toolkit import VIC, Guest, Seat, get, get_weather, message

from mirada import InputError
from mirada.inputs.tools import toolbox


def test_functions_and_classes_describe_themselves():
    def sphinx(a: int, b=2):
        """Adds.

        :param int a: The first.
        :returns: The sum.
        """

    def numpy(a: int):
        """Doubles.

        Parameters
        ----------
        a : int
            The first.
        """

    weather, *others, guest = toolbox([get_weather, sphinx, partial(numpy), Guest]).shown
    assert weather.described["function"] == {
        "name": "get_weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Its name, in any language."},
                "unit": {"type": "string", "enum": ["°C", "°F"], "default": "°C"},
            },
            "required": ["city"],
            "additionalProperties": False,
        },
    }
    assert [(each.name, each.description) for each in others] == [("sphinx", "Adds."), ("numpy", "Doubles.")]
    assert all(each.parameters["properties"]["a"]["description"] == "The first." for each in others)
    assert (guest.name, guest.description, guest.parameters["required"]) == ("Guest", "", ["age"])


def test_what_a_partial_binds_is_kept_from_the_model():
    def orders(connection, since: "Seat", password: str, database: object, most: int = 5):
        """Lists orders."""

    (shown,) = toolbox([partial(orders, None, password="hunter2", database=object())]).shown
    assert (shown.name, shown.description) == ("orders", "Lists orders.") and "hunter2" not in str(shown)
    assert list(shown.parameters["properties"]) == ["since", "most"] and shown.parameters["required"] == ["since"]


def tool(parameters, **others):
    return {"name": "f", "parameters": {"type": "object", **parameters}, **others}


@pytest.mark.parametrize("name", ["tagged", "xml"])
def test_schemas_as_other_programs_write_them(templated, name):
    unique = {"properties": {"a": {"type": "array", "uniqueItems": True, "maxItems": 1}}}
    either = {"anyOf": [{"required": ["a"]}, {"required": ["b"]}], "properties": {"a": {"const": 1}, "b": {"const": 2}}}
    noted = {"$schema": "http://json-schema.org/draft-07/schema#", "required": ["ñ a"]}
    noted["properties"] = {"ñ a": {"type": ["integer", "null"], "format": "int32"}, "any": True}
    for each in (
        {"name": "f"},
        tool(either),
        tool(noted),
        tool(unique, strict=False),
        {"name": "f", "inputSchema": noted},
    ):
        with saying(model := templated(name), ""):
            (call,) = model.chat("Hi", tools=[each], tool_choice="f", reasoning_effort=0, max_new_tokens=300).tool_calls
        jsonschema.validate(call.arguments, each.get("parameters") or each.get("inputSchema", {}))
    with pytest.raises(InputError, match=r'The tool f can.t be used.*uniqueItems.*"strict": false'):
        model.chat("Hi", tools=[get, tool(unique)])
    looking = {"properties": {"a": {"type": "string", "pattern": "^(?!a)"}}}
    with pytest.raises(InputError, match='"strict": false'):
        model.chat("Hi", tools=[tool(looking)])
    assert model.chat("Hi", tools=[tool(looking, strict=False)], max_new_tokens=1).finish_reason == "length"


KEYWORDS = ["type", "properties", "required", "items", "enum", "anyOf", "$ref", "$defs", "format", "const", "a", "b:"]
VALUES = ["object", "string", "array", "null", "boolean", "a", "", "#", "#/$defs/a", True, False, None, 1]
ODD_SCHEMAS = st.recursive(
    st.sampled_from(VALUES),
    lambda x: st.lists(x, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), x, max_size=3),
)


@given(
    st.sampled_from(["tagged", "xml", "quoted"]),
    st.dictionaries(st.sampled_from(["a", "b:", ""]), ODD_SCHEMAS),
    st.data(),
)
def test_an_odd_schema_is_refused_or_held_to(templated, name, properties, data):
    others = data.draw(st.dictionaries(st.sampled_from(KEYWORDS[2:]), ODD_SCHEMAS, max_size=1))
    odd = tool({"properties": properties, "required": list(properties)[:1], **others})
    with suppress(InputError), babbling(model := templated(name), 0):
        for call in model.chat("Hi", tools=[odd], tool_choice="f", reasoning_effort=0, max_new_tokens=150).tool_calls:
            with suppress(jsonschema.SchemaError):
                jsonschema.validate(call.arguments, odd["parameters"])


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"tools": get}, "tools must be a list"),
        ({"tools": [get, get]}, "Two tools have the name get"),
        ({"tools": [lambda: 1]}, "Tool 1 needs a name"),
        ({"tools": [{"type": "web_search"}]}, "only functions"),
        ({"tools": ["get"]}, "Tool 1 must be a function"),
        ({"tools": [tool({"type": "string"})]}, '"type": "object"'),
        ({"tools": [tool({"default": {1}})]}, "is not JSON"),
        ({"tools": [tool({"properties": {"a": {"$ref": "#/$defs/b"}}})]}, "The tool f can't be used"),
        ({"tools": [{"name": f"f{n}"} for n in range(513)]}, "at most 512 tools"),
        ({"tools": [get], "tool_choice": "any"}, "not 'any'; the tools are get"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": [get], "parallel_tool_calls": "no"}, "True or False"),
        ({"tools": [get], "template": {"tools": []}}, "given twice"),
    ],
)
def test_bad_tools_are_named(templated, keywords, cause):
    with pytest.raises(InputError, match=cause):
        templated("tagged").chat("Hi", **keywords)


def test_bad_calls_and_results_are_named(templated):
    for bad in (message({"function": {"name": "f", "arguments": '{"a'}}), VIC.result(object()), message(7)):
        with pytest.raises(InputError, match="message 2"):
            templated("tagged").chat([{"role": "user", "content": "Hi"}, bad, {"role": "user", "content": "Hi"}])
