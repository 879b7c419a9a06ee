"""Reading lines such as `VOTE: x` as models really write them, and comparing what they say."""

import re
import unicodedata
from difflib import SequenceMatcher
from itertools import pairwise

from treadle.core.text import shorten

_READ = 20_000  # characters, at each end of a reply
_NAMES = "VOTE|POSITION|ARGUMENTS|CONFIDENCE|REASONING|ALTERNATIVES"
_LABEL = re.compile(
    # At the start of a line, in any case, perhaps in a list, in bold, in JSON or as a heading.
    r"(?im:^[ \t#*_`\"{+•-]{0,12}(?:\d\d?[.)][ *_]{1,4})?(?:(?:my|final) ){0,2}"
    rf"(?P<first>{_NAMES}|response to [^\n*]{{1,110}}?)(?: level| score)?(?: \([^\n)]{{1,20}}\))?"
    r"[ *_`\"]{0,4}(?:[:\uff1a=](?!\w+[*_]*:)|\s[-\u2013\u2014] |\r?$)[*_]{0,3})"
    # Further on in a line, only in capitals or as a key of JSON.
    rf"|(?<=[ *|,;])(?P<later>{_NAMES})\*{{0,2}}:\*{{0,2}}|\"(?P<key>(?i:{_NAMES}))\":"
)
_QUOTED = re.compile(r"^ {0,3}>.*$", re.MULTILINE)
_BULLET = re.compile(r"^\s*(?:[-*+•]|\d\d?[.)])\s+")
_NUMBER = re.compile(r"(-?\d{0,9}[.,]?\d{1,9}) ?(%|percent|(?:/|out of) ?([1-9]\d{0,3}))?")
_SURENESS = {"high": 0.9, "medium": 0.6, "moderate": 0.6, "low": 0.3}
_WORD = re.compile(r"[\w+#]+")
_NEGATION = re.compile(r"\b(?:no|not|never|cannot|against|without)\b|n['\u2019]t\b")
_DRESSING = " \t\r*_`\"'\u201c\u201d,;|{}"


def sections(reply: str) -> dict[str, str]:
    """The text after each label, by the label in lower case. The last in capitals counts."""
    if len(reply) > 2 * _READ:
        reply = f"{reply[:_READ]}\n{reply[-_READ:]}"
    text = _QUOTED.sub("", reply)  # what it quotes is another's
    if not _LABEL.search(text):
        text = re.sub(r"(?m)^ {0,3}> ?", "", reply)
    found, in_capitals = {}, set[str]()
    for label, following in pairwise([*_LABEL.finditer(text), None]):
        assert label is not None
        body = text[label.end() : following.start() if following else None].strip()
        name = label["first"] or label["later"] or label["key"]
        if first_line(body) and (name.isupper() or name.lower() not in in_capitals):
            found[name.lower()] = body
            in_capitals |= {name.lower()} if name.isupper() else set()
    return found


def first_line(text: str, limit: int = 300) -> str:
    lines = (_BULLET.sub("", line).strip(_DRESSING) for line in text.splitlines())
    return shorten(next(filter(None, lines), "").replace("**", ""), limit)


def items(text: str, most: int = 10, limit: int = 500) -> list[str]:
    return [item for line in text.splitlines() if (item := first_line(line, limit))][:most]


def confidence_in(text: str, default: float, scale: int) -> float:
    """From 0 to 1. `scale` is what was asked for, which is not always what is given."""
    line = first_line(text).lower()
    if not (found := _NUMBER.search(line)):
        return next((_SURENESS[word] for word in _WORD.findall(line) if word in _SURENESS), default)
    value = float(found[1].replace(",", "."))
    if found[2]:
        value /= int(found[3] or 100)
    elif value > 1 or (scale == 100 and found[1].isdecimal()):
        value /= 10 if scale == 1 and value <= 10 else 100
    return min(max(value, 0), 1)


def key_of(choice: str) -> str:
    """Without case, spaces and punctuation, but C# is not C, nor 1.5 15, nor -1 1."""
    text = unicodedata.normalize("NFKC", choice).casefold()

    def counts(before: str, mark: str, after: str) -> bool:
        kind = unicodedata.category(mark)
        return (
            kind[0] in "LN"
            or kind in ("Sm", "Sc")
            or (kind[0] == "M" and before.isalpha())
            or (mark == "#" and before.isalpha())
            or (mark in "-." and before == " " and after.isdigit())
            or (mark != "," and before.isdigit() and after.isdigit())
        )

    marks = zip(f" {text}", text, f"{text[1:]} ", strict=False)
    return "".join(mark for before, mark, after in marks if counts(before, mark, after)) or text


def likeness(one: str, other: str) -> float:
    """From 0 to 1, by their words. A "not" more or less makes them unlike."""
    one, other = one.casefold(), other.casefold()
    if len(_NEGATION.findall(one)) != len(_NEGATION.findall(other)):
        return 0
    return SequenceMatcher(None, _WORD.findall(one), _WORD.findall(other), autojunk=False).ratio()
