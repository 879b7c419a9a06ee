"""Checking the regular expressions that files hold."""

import re

from pydantic import AfterValidator

_MAX_CHARACTERS, _MAX_UNROLLED = 10_000, 100_000
_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\[\]\\])*\]|\{\s*([0-9]{1,18})[\s,0-9]*\}|.", re.DOTALL)


def regex_problem(pattern: str) -> str:
    import regex

    if len(pattern) > _MAX_CHARACTERS or _unrolled_size(pattern) > _MAX_UNROLLED:
        return "it is too long, or repeats too often. Use + in place of a large count"
    try:
        regex.compile(pattern)
    except regex.error as error:
        return str(error)
    except RecursionError:
        return "its groups are nested too deeply"
    return ""


def _unrolled_size(pattern: str) -> int:
    """`regex` compiles x{3} as xxx, so a few nested counts would take all memory."""
    groups, last = [0], 0
    for token in _TOKEN.finditer(pattern):
        if token[0] == "(":
            groups.append(0)
        elif token[1]:
            groups[-1] += last * max(int(token[1]) - 1, 0)
        else:
            last = groups.pop() if token[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
    return sum(groups)


def _all_compile(patterns: tuple[str, ...]) -> tuple[str, ...]:
    for number, pattern in enumerate(patterns, 1):
        if problem := regex_problem(pattern):
            raise ValueError(f"has no regular expression as item {number}: {problem}")
    return patterns


are_patterns = AfterValidator(_all_compile)
