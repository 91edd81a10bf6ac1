"""Combines mappings: a project's own come first, then a template's, then those of the types."""

from collections.abc import Mapping
from typing import Any

Json = Mapping[str, Any]


def completed(own: Json, typed: Json) -> dict[str, Any]:
    """The project's own, where a field that names no other type has the rest from `typed`."""
    inner = {
        name: completed(it, typed.get("properties", {}).get(name, {}))
        for name, it in own.get("properties", {}).items()
    }
    is_same_type = "type" in typed and own.get("type", typed["type"]) == typed["type"]
    return {**(typed if is_same_type else {}), **own, **({"properties": inner} if inner else {})}


def lacking(typed: Json, index: Json, *, has_rules: bool = False) -> dict[str, Any]:
    """The fields of `typed` on which an index's mapping says nothing."""
    if str(index.get("dynamic")).lower() == "false" or index.get("enabled") is False:
        return {}
    found, present = {}, index.get("properties", {})
    has_rules = has_rules or bool(index.get("dynamic_templates"))
    for name, it in typed.get("properties", {}).items():
        there = present.get(name, {})
        if "properties" in it and there.get("type", "object") in ("object", "nested"):
            if inner := lacking(it, there, has_rules=has_rules):
                found[name] = {"type": there.get("type", "object"), "properties": inner}
        # A template's own rules are mostly for texts.
        elif not there and not (has_rules and it.get("type") == "text"):
            found[name] = it
    return found
