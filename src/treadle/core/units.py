"""Sizes and spans of time, as people read them."""

DAY = 86_400


def size_text(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.{int(unit != 'bytes')}f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"


def span_text(seconds: float) -> str:
    for unit, length in (("d", DAY), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
