"""Names and numbers as every view writes them."""

from __future__ import annotations

from collections.abc import Sequence

MAX_TEXT = 2000


def plain(text: str, limit: int = MAX_TEXT) -> str:
    """Return one line of limited length, with control characters and lone surrogates spelt out."""
    if len(text) > limit:  # The end of a message often says what to do, and that of a name tells it apart.
        text = f"{text[: limit // 2]}...{text[-(limit // 2) :]}"
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def capped(items: Sequence[str], limit: int) -> Sequence[str]:
    return items if len(items) <= limit + 1 else [*items[:limit], f"and {len(items) - limit:,} more"]


def count(number: int | None) -> str:
    return "-" if number is None else f"{number:,}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(nbytes: int | None) -> str:
    return "-" if nbytes is None else scaled(nbytes, "B")


def scaled(amount: float, unit: str) -> str:
    """Write an amount in three digits, with a decimal prefix."""
    for prefix in ("", "k", "M", "G", "T"):
        if amount < 999.5:
            return f"{amount:.3g} {prefix}{unit}"
        amount /= 1000
    return f"{amount:.3g} P{unit}"


def change(before: int | None, after: int | None) -> str:
    if not before or after is None or before == after:
        return ""
    share = (after - before) / before
    return f"{share:+.0%}" if 0.095 <= abs(share) < 0.995 or share >= 1 else f"{share:+.1%}"


def error(number: float | None) -> str:
    """Write an output's error, which a report holds as None where it is infinite."""
    return "inf" if number is None else f"{number:.2g}"


def percent(share: float | None) -> str:
    """Write a relative error, which a report holds as None where it is infinite."""
    if share is None or share == float("inf"):
        return "inf"
    return f"{share:.0%}" if share >= 0.9995 else f"{100 * share:.3g}%" if share >= 1e-5 else f"{share:.3%}"


def shape(dims: Sequence[int | str | None] | None) -> str:
    return "" if dims is None else f"[{', '.join('?' if dim is None else str(dim) for dim in dims)}]"


def duration(seconds: float) -> str:
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:,.2f} s"
