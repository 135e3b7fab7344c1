"""Turn Pydantic's list of complaints into one refusal that names the field."""

from collections.abc import Sequence
from typing import Any

from kvgrove.server.wire import Refusal, unsupported


def refusal_of_fields(errors: Sequence[Any], body: object) -> Refusal:
    if not isinstance(body, dict):
        return Refusal(400, "The body must be a JSON object.", code="invalid_json")
    located = [(_path(error, body), error) for error in errors]
    # A union complains once for each of its members. The one that got furthest was meant.
    field = located[0][0][:1]
    path, error = max(
        (pair for pair in located if pair[0][:1] == field), key=lambda pair: len(pair[0])
    )
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]
    if error["type"] == "extra_forbidden":
        return unsupported(param, "this server has no such parameter. Leave it out.")
    if error["type"] == "missing":
        message = f"The parameter '{param}' is missing."
        return Refusal(400, message, param=param, code="missing_required_parameter")
    wishes = dict.fromkeys(other["msg"] for place, other in located if place == path)
    wish = " or ".join(wishes).replace(" or Input should be ", " or ")
    return Refusal(400, f"Invalid '{param}': {wish}.", param=param, code="invalid_value")


def _path(error: Any, body: object) -> list[str | int]:
    """The error's place in `body`, without the names that Pydantic gives to members of a union."""
    path, value, steps = [], body, error["loc"][1:]
    for number, step in enumerate(steps, 1):
        in_list = isinstance(value, list) and isinstance(step, int)
        if in_list or (isinstance(value, dict) and step in value):
            path.append(step)
            value = value[step]  # type: ignore[index]
        elif error["type"] == "missing" and number == len(steps):
            path.append(step)
    return path
