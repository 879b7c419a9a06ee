"""A turn's text, for a stream that can take nothing back."""

from treadle.core.entries import Entry, Reply
from treadle.runtime.turn import Draft, Event

BEGINS_AGAIN = "\n\n[Disregard the text above. The answer begins again.]\n\n"


class Transcript:
    """Each method returns what to send next, which may be nothing."""

    def __init__(self) -> None:
        self._sent: list[str] = []
        self._open = ""  # what was sent of the reply that is being written
        self._gap = ""

    @property
    def text(self) -> str:
        return "".join(self._sent)

    def tell(self, event: Event) -> str:
        match event:
            case Draft(text) if not self._open.startswith(text):  # else a retry is catching up
                return self.settle(text)
            case Entry(body=Reply(text=text, calls=calls)) if calls:
                piece = self.settle(text)
                self._gap, self._open = "\n\n" if self._open.strip() else self._gap, ""
                return piece
        return ""

    def settle(self, text: str) -> str:
        """Makes the stream end in `text`."""
        if text.startswith(self._open):
            piece = text[len(self._open) :]
        elif text.strip() == self._open.strip():
            return ""
        else:
            piece = (BEGINS_AGAIN if self._open.strip() else "") + text
        self._open = text
        if piece:
            piece, self._gap = self._gap + piece, ""
            self._sent.append(piece)
        return piece
