"""The one meaning of a glob, in an agent's file and in a filter."""

import fnmatch
import re
import unicodedata
from collections.abc import Iterable


class Globs:
    """One without a slash matches a name at any depth. A folder stands for all that is in it."""

    def __init__(self, patterns: Iterable[str]) -> None:
        forms = [form for pattern in patterns for form in _forms(_plain(pattern))]
        self._regex = re.compile("|".join(map(fnmatch.translate, forms))) if forms else None

    def __bool__(self) -> bool:
        return self._regex is not None

    def match(self, path: str) -> bool:
        return bool(self._regex and self._regex.match(f"/{_plain(path)}/"))


def _forms(pattern: str) -> set[str]:
    pattern = pattern.replace("\\", "/").rstrip("/")
    start = "/" if "/" in pattern else "*/"
    whole = f"{start}{pattern.removeprefix('./').lstrip('/')}/*"
    return {whole, whole.replace("/**/", "/")}


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text).lower()
