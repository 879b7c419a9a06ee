"""Comparing texts by their words."""

import re
import unicodedata
from collections.abc import Collection

# Scripts written without spaces: Thai, Lao, Myanmar, Khmer, kana, Han and Hangul.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
    "\uf900-\ufaff\U00020000-\U0003134f"
)
STOP_WORDS = frozenset(
    """
    a about am an and any are as at be been but by can could did do does for from had has have he
    her his how i if in into is it its me my of on or our please s she should so some t than that
    the their them then there these they this those to us was we were what when where which who
    whom why will with would you your
    """.split()  # noqa: SIM905
)
_WORD = re.compile(f"(?P<unspaced>[{UNSPACED}]+)|[^\\W_{UNSPACED}]+")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_ACCENTS = re.compile("[\u0300-\u036f]")
_ENDING = re.compile(r"(?<=\w{3})(ation|ing|ed|[eisy]){1,5}$")


def stems(text: str) -> list[str]:
    """The words that carry meaning, without case, accents or English endings."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text)))
    found: list[str] = []
    for match in _WORD.finditer(_HUMP.sub(" ", text).casefold()):
        word = match[0]
        if match["unspaced"]:
            found += (word[at : at + 2] for at in range(max(len(word) - 1, 1)))
        elif word not in STOP_WORDS:
            found.append(_ENDING.sub("", word[:64]))
    return found


def share_in(wanted: Collection[str], found: Collection[str]) -> float:
    return sum(stem in found for stem in wanted) / len(wanted) if wanted else 0.0
