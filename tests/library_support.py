"""Skill and pattern files, and what a model was told of them."""

import re

import yaml


def skill_file(name, instructions="", *, metadata=None, **keys):
    about = {"name": name, "description": f"About {name}.", **(metadata or {})}
    prompt = {"instructions": instructions or f"Instructions of {name}."}
    return yaml.safe_dump({"kind": "Skill", "metadata": about, "prompt": prompt, **keys})


def skills(**named):
    return {f"skills/{name}.yaml": skill_file(name, **keys) for name, keys in named.items()}


def pattern_file(description, **keys):
    return yaml.safe_dump({"description": description, **keys})


def everything(request):
    return "\n".join([request.system, *request.texts])


def active(request):
    """The skills that the request tells the model to follow."""
    names = {}
    for name, state in re.findall(
        r'\[The skill "(.+?)" is (active|no longer)', everything(request)
    ):
        names[name] = state == "active"
    return sorted(name for name, is_active in names.items() if is_active)


def patterns_in(text):
    return re.findall(r'\[The pattern "(.+?)" may help', text)


def starts_with(later, earlier):
    messages = earlier.body["messages"]
    return (later.body["messages"][: len(messages)], later.tools) == (messages, earlier.tools)
