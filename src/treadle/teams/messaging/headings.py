"""How a message reads to its recipient."""

import json
import re
from collections.abc import Mapping

# Invisible signs and line breaks between the words must not hide one.
_HEADING = re.compile(r"[\[［【](?=\W{0,20}(?:MESSAGE\W{0,20}FROM|BROADCAST\W{0,20}on))", re.I)


def headed(sender: str, text: str, topic: str = "") -> str:
    """Only the first line is a heading: whatever looks like one in the text loses its bracket."""
    about = f"BROADCAST on topic '{topic}'" if topic else "MESSAGE"
    return f"[{about} FROM {sender}]:\n\n{_HEADING.sub('(quoted: ', text)}"


def with_details(text: str, message_type: str, metadata: Mapping[str, str]) -> str:
    details = [f"Type: {message_type}"] * (message_type not in ("", "message"))
    if metadata:
        details.append(f"Metadata: {json.dumps(metadata, ensure_ascii=False, sort_keys=True)}")
    return "\n\n".join([text, *details])
