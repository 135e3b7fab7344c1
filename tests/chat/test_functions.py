"""Python functions as tools."""

from typing import Literal

import pytest

from kvgrove import InvalidRequest
from kvgrove.chat.functions import describe


def book(
    city: str,
    nights: int | None,
    seat: Literal["aisle", "window"],
    tags: list[str],
    prices: dict[str, float],
    place: tuple[float, float],
    code: int | str = 0,
    meal: str = "none",
) -> bool:
    """Book a trip.

    It takes a while.

    Args:
        city: Where to go, as in
            "Oslo".
        nights: How long.
        seat: Which seat.
        tags: Labels.
        prices: By item.
        place: Latitude and longitude.
        code: A voucher.
        meal: What to eat. (choices: ["none", "fish"])

    Returns:
        Whether it worked.
    """


def test_a_function_is_described_as_transformers_describes_it():
    from transformers.utils.chat_template_utils import get_json_schema

    assert repr(describe(book)) == repr(get_json_schema(book))  # Templates keep the keys' order.


def test_a_docstring_may_be_missing():
    def now(): ...

    assert describe(now)["function"]["parameters"] == {"type": "object", "properties": {}}


def untyped(city): ...
def unwritable(city: complex): ...


@pytest.mark.parametrize(
    ("function", "cause"),
    [(untyped, "city .* needs a type hint"), (unwritable, "complex"), (lambda: 1, "no name")],
)
def test_what_cannot_be_described_is_named(function, cause):
    with pytest.raises(InvalidRequest, match=cause):
        describe(function)
