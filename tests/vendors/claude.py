"""The rules of Claude's models, which hold wherever they are served."""

import re

from vendors.rules import closed_schema, demand, fields, object_schema, one_of

TOOL_KEYS = r"[a-zA-Z0-9_.-]{1,64}"
BINDING_BETA = "thinking-binding-controls-2026-08-01"


def version(model):
    return tuple(map(int, re.search(r"claude-[a-z]+-(\d)[-.](\d)", model).groups()))


def check_settings(model, seen, given, *, betas=""):
    """`given` has the names of the Messages API. Returns whether unbound thinking is dropped."""
    thinking, config = given.get("thinking", {}), given.get("output_config", {})
    mode, age = thinking.get("type"), version(model)
    sampling = given.keys() & {"temperature", "top_p", "top_k"}
    demand(not sampling or age < (4, 7), f"{sampling} is deprecated for this model")
    demand(not {"temperature", "top_p"} <= sampling, "temperature and top_p exclude each other")
    demand(0 <= given.get("temperature", 0) <= 1, "temperature must be from 0 to 1")
    if given.get("tool_choice", {}).get("type") in ("any", "tool"):
        demand(age < (5, 5) and mode != "enabled", "tool_choice may not force a tool")
    if "thinking" in given:
        extra = "display block_binding" if BINDING_BETA in betas else "display"
        fields(thinking, "type budget_tokens" if mode == "enabled" else "type", extra)
        modes = "enabled " * (age < (4, 7)) + "adaptive " * (age >= (4, 6))
        one_of(mode, modes + ("disabled" if age < (5, 5) else "between_tools"), "thinking.type")
    if mode == "enabled":
        demand(1024 <= thinking["budget_tokens"] < given["max_tokens"], "budget_tokens is amiss")
    if "effort" in fields(config, "", "effort format"):
        demand(age >= (4, 6), "this model does not support the effort parameter")
        one_of(config["effort"], "low medium high xhigh max", "effort")
    if "format" in config:
        one_of(fields(config["format"], "type schema")["type"], "json_schema", "format")
        seen.schema = closed_schema(object_schema(config["format"]["schema"]))
    seen.effort = config.get("effort") or thinking.get("budget_tokens")
    seen.shows_thoughts = age < (5, 5) or thinking.get("display") == "summarized"
    return thinking.get("block_binding", {}).get("prefix_mismatch_behavior") == "drop_block"


def think(vendor, seen, thought):
    """The text and signature of a readable block, and the data of a redacted one after it."""
    text, prefix = thought if seen.shows_thoughts else "", tuple(seen.blocks)
    signature = vendor.sign((thought, text, prefix))
    return text, signature, vendor.sign(signature)


def check_thinking(vendor, seen, echoed, drops):
    """`echoed` has (text, signature) for a readable block and (None, data) for a redacted one.

    Call it before the blocks of their message are added to `seen`.
    """
    if not echoed:
        return
    demand([text is None for text, _ in echoed] == [False, True], "thinking blocks were modified")
    (text, signature), (_, data) = echoed
    demand(vendor.vouched(data) == signature, "thinking blocks were modified")
    thought, shown, prefix = vendor.vouched(signature)
    demand(text == shown, "thinking blocks were modified")
    if version(vendor.model) >= (5, 5) and prefix != tuple(seen.blocks):
        demand(drops, "a thinking block is bound to a different conversation")
    else:
        seen.turns[-1].thoughts.append(thought)


def check_markers(lifetimes):
    demand(len(lifetimes) <= 4, "a maximum of 4 blocks with cache_control may be provided")
    for lifetime in lifetimes:
        one_of(lifetime, "5m 1h", "ttl")
    demand(lifetimes == sorted(lifetimes), "a 1h marker must not come after a 5m one")
