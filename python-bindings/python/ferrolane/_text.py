"""Plain-text tables, and the times in them."""

from collections.abc import Sequence


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def format_table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignments, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)


def parse_switch(variable: str, value: str) -> bool:
    """The meaning of an environment variable that is on or off."""
    word = value.strip().strip("\"'").lower()
    if word not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"{variable} is {value!r}; use 1 or 0")
    return word in ("1", "true", "yes", "on")
