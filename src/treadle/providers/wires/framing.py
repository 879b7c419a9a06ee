"""A stream's events, each a JSON text, from bytes that arrive in any pieces."""

import json
import re
import struct
import zlib
from typing import Protocol

_LINE_END = re.compile(rb"\r\n|\n|\r")
_PRELUDE = struct.Struct(">III")  # total length, length of the headers, checksum of those two
_VALUE_BYTES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}  # other types state their length


class Framing(Protocol):
    def feed(self, chunk: bytes) -> list[bytes]:
        """Each event that this chunk completes. Raises ValueError."""

    def finish(self) -> list[bytes]: ...


class EventReader:
    """Server-sent events. Splits bytes, never text, as U+2028 is legal inside JSON strings."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        *lines, rest = _LINE_END.split(chunk) if b"\r" in chunk else chunk.split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += rest
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data = []
        return events

    def finish(self) -> list[bytes]:
        """Some servers end without the last blank line."""
        return self.feed(b"\n\n\n")


class LineReader:
    """One object a line, or one in all that is laid out over many."""

    def __init__(self) -> None:
        self._rest = bytearray()
        self._is_laid_out = False

    def feed(self, chunk: bytes) -> list[bytes]:
        self._rest += chunk
        if self._is_laid_out or b"\n" not in chunk:
            return []
        *lines, rest = bytes(self._rest).split(b"\n")
        for at, line in enumerate(lines):
            if line.strip() == b"{":
                self._is_laid_out, self._rest = True, bytearray(b"\n".join([*lines[at:], rest]))
                return lines[:at]
        self._rest = bytearray(rest)
        return lines

    def finish(self) -> list[bytes]:
        return [bytes(self._rest)]


class FrameReader:
    """AWS's binary event stream. An event becomes `{"its type": payload}`."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        self._rest += chunk
        events = []
        while len(self._rest) >= _PRELUDE.size:
            total, header_bytes, checksum = _PRELUDE.unpack_from(self._rest)
            if checksum != zlib.crc32(self._rest[:8]) or total < header_bytes + 16:
                raise ValueError("not an event stream")
            if len(self._rest) < total:
                break
            frame = bytes(self._rest[:total])
            del self._rest[:total]
            if int.from_bytes(frame[-4:]) != zlib.crc32(frame[:-4]):
                raise ValueError("a damaged frame")
            payload_at = _PRELUDE.size + header_bytes
            events.append(_event(_headers(frame[_PRELUDE.size : payload_at]), frame[payload_at:-4]))
        return events

    def finish(self) -> list[bytes]:
        if self._rest:
            raise ValueError("half a frame")
        return []


def _headers(data: bytes) -> dict[str, str]:
    headers, at = {}, 0
    while at < len(data):
        type_at = at + 1 + data[at]
        name, kind, at = data[at + 1 : type_at], data[type_at], type_at + 1
        if (size := _VALUE_BYTES.get(kind)) is None:
            size, at = int.from_bytes(data[at : at + 2]), at + 2
        headers[name.decode()] = data[at : at + size].decode(errors="replace")
        at += size
    return headers


def _event(headers: dict[str, str], payload: bytes) -> bytes:
    if kind := headers.get(":exception-type") or headers.get(":error-code"):
        message = json.loads(payload or "{}").get("message") or headers.get(":error-message")
        return json.dumps({"error": {"type": kind, "message": message or kind}}).encode()
    return b"{%b:%b}" % (json.dumps(headers.get(":event-type", "")).encode(), payload or b"{}")
