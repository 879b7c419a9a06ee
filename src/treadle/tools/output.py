"""Reading a tool's result, and checking it against the schema in its contract."""

import json
from contextlib import suppress
from typing import Any

from treadle.core.text import shorten


def json_or_text(result: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(result)
    return result


def schema_problem(schema: dict[str, Any]) -> str:
    import jsonschema

    try:
        jsonschema.Draft202012Validator.check_schema(schema)
    except jsonschema.SchemaError as error:
        return shorten(error.message, 200)
    return ""


def output_problem(schema: dict[str, Any], text: str) -> str:
    """Blocks. A result is text, so it fits if it does as JSON or as it stands."""
    return _problem(schema, json_or_text(text), text)


def json_problem(schema: dict[str, Any], text: str) -> str:
    """Blocks."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return "it is not JSON"
    return _problem(schema, value)


def _problem(schema: dict[str, Any], *readings: Any) -> str:
    import jsonschema
    import referencing

    # An empty registry, so that a $ref fetches nothing.
    validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
    try:
        errors = [jsonschema.exceptions.best_match(validator.iter_errors(r)) for r in readings]
    except Exception as error:  # such as a $ref that leads nowhere
        return f"its schema cannot be applied ({shorten(str(error), 200)})"
    if not all(errors):
        return ""
    return f"at {errors[0].json_path}, {shorten(errors[0].message, 300)}"
