"""The types of a tool's arguments. In XML, nothing else tells 12 from "12"."""

from collections.abc import Iterator
from typing import Any

from .templates import Json

_REFERENCES = 8  # that are followed for one parameter
_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def with_plain_types(tool: Json) -> Json:
    """Each parameter with just its `type`, since transformers' parser follows no reference and no `enum`."""
    root = tool["function"].get("parameters") or {}
    given = root["properties"] if isinstance(root.get("properties"), dict) else {}
    properties = {name: {"type": [*dict.fromkeys(_types(each, root, set()))]} for name, each in given.items()}
    return {"function": {"name": tool["function"]["name"], "parameters": {"properties": properties}}}


def _types(schema: Any, root: Json, seen: set[str]) -> Iterator[str]:
    if not isinstance(schema, dict):
        return
    yield from (each for each in _listed(schema, "type") if isinstance(each, str))
    if "type" not in schema:
        values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
        yield from (_NAMES.get(type(each), "null") for each in values)
    if schema.get("nullable"):
        yield "null"
    inner = [each for key in ("anyOf", "oneOf", "allOf") for each in _listed(schema, key)]
    if isinstance(reference := schema.get("$ref"), str) and reference not in seen and len(seen) < _REFERENCES:
        seen.add(reference)
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        inner.append(target)
    for each in inner:
        yield from _types(each, root, seen)


def _listed(schema: Json, key: str) -> list[Any]:
    found = schema.get(key, [])
    return found if isinstance(found, list) else [found]
