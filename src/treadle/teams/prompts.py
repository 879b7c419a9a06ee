"""Putting a prompt together from parts, any of which may be empty."""


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def listed(title: str, lines: tuple[str, ...] | list[str]) -> str:
    return "\n".join([f"{title}:", *(f"- {line}" for line in lines)]) if lines else ""
