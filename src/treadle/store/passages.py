"""Text as the full-text index needs it, on the way in and in a query."""

import json
import re
import unicodedata
from collections.abc import Iterator

from treadle.core.text import well_formed
from treadle.core.words import STOP_WORDS, UNSPACED

_LENGTH, _OVERLAP = 1_500, 100
_MAX_TERMS = 48
_BREAK = "\u200b"  # no letter to the tokenizer, and taken out of what is shown
_CHARACTER = re.compile(f"[{UNSPACED}]")
_WORD = re.compile(f"[{UNSPACED}]+|[^\\s{UNSPACED}]+")
_WIDE = re.compile("[\uff10-\uff19\uff21-\uff3a\uff41-\uff5a\uff66-\uff9f\ufb00-\ufb06]+")
_JSON_OBJECT = re.compile(r'\{\s*"')
_JSON_TEXTS = re.compile(r'\[[\s\[]*"|"(?:[^"\\]++|\\.)*+"\s*\Z')  # an array of them, or one
_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4}|\\[nrt\\])+")


def passages(text: str) -> Iterator[str]:
    """Overlapping, so that a phrase at a border is whole in one of them."""
    found = _JSON_TEXTS.match(text) or _JSON_OBJECT.search(text)
    json_start, start = found.start() if found else len(text), 0
    while True:
        end = start + _LENGTH
        if end < len(text):
            end = max(text.rfind(" ", end - _OVERLAP, end), end - _OVERLAP)
        border = min(max(json_start, start), end)
        yield prepared(text[start:border] + _unescaped(text[border:end]))
        if end >= len(text):
            return
        start = text.find(" ", end - 2 * _OVERLAP, end - _OVERLAP) + 1 or end - _OVERLAP


def shown(snippet: str) -> str:
    return " ".join(unprepared(snippet).split())


def unprepared(text: str) -> str:
    return text.replace(_BREAK, "")


def match_terms(query: str) -> list[str]:
    """The words. Each is quoted, so nothing in a query is syntax, and an identifier such as
    INV-2024_7 matches its parts in order. Empty if the query has no letter or digit."""
    terms: list[str] = []
    for word in _WORD.findall(_normalised(query[:2_000])):
        terms.append(word)
        if _CHARACTER.match(word) and len(word) > 2:
            terms += (word[at : at + 2] for at in range(len(word) - 1))
    usable = [term for term in dict.fromkeys(terms) if any(map(str.isalnum, term))]
    usable = [term for term in usable if term.lower().strip("?!.,") not in STOP_WORDS] or usable
    return ['"{}"'.format(prepared(term).replace('"', " ")) for term in usable[:_MAX_TERMS]]


def _unescaped(text: str) -> str:
    """Or in JSON, the first word of a line would start with an n."""
    return _ESCAPES.sub(lambda found: well_formed(json.loads(f'"{found[0]}"')), text)


def _normalised(text: str) -> str:
    text = text.replace("\0", " ")
    if text.isascii():
        return text
    narrow = _WIDE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    return unicodedata.normalize("NFC", narrow)


def prepared(text: str) -> str:
    """For a full-text table."""
    text = _normalised(text)
    return text if text.isascii() else _CHARACTER.sub(f"{_BREAK}\\g<0>{_BREAK}", text)
