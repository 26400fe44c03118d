"""The tools and calls that the tests of tools share."""

import enum
from typing import Annotated, Literal

import pydantic

from mirada import ToolCall
from mirada.inputs.tools import toolbox


def get_weather(city: str, unit: Literal["°C", "°F"] = "°C"):
    """The weather in a city.

    Args:
        city: Its name,
            in any language.
    """
    raise AssertionError("Mirada never runs a tool")


def get():
    """Takes nothing."""


class Seat(enum.Enum):
    AISLE, WINDOW = "aisle", "window"


class Guest(pydantic.BaseModel):
    age: Annotated[int, pydantic.Field(ge=0, le=120)]
    name: str | None = None


def book(
    code: Annotated[str, pydantic.Field(pattern="^[A-C]{2}$")],
    guests: list[Guest],
    late: bool,
    notes: list[str] | None = None,
    price: float = 0,
    seat: Seat = Seat.AISLE,
    wish: str | None = None,
):
    """Books a table."""


TOOLS = [get_weather, get, book]
SCHEMAS = {tool.name: tool.parameters for tool in toolbox(TOOLS).shown}
WEATHER = ToolCall("get_weather", {"city": 'L\'Escala "vella" {鰻}\n2', "unit": "°F"})
BOOKING = ToolCall("book", {"code": "AB", "guests": [{"age": 7, "name": "Ada"}], "late": True, "price": -1.5})
BOOKING.arguments |= {"seat": "window", "wish": "12"}
VIC = ToolCall("get_weather", {"city": "Vic"})
USUAL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Vic"}}\n</tool_call>'


def message(*calls, text=""):
    return {"role": "assistant", "content": text, "tool_calls": list(calls)}
