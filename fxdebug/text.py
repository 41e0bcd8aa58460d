"""Keep the user's text as text: in a terminal, in DOT and in SVG."""

import textwrap

_XML = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;"})
# Graphviz expands \N and its like inside a markup label too, and stumbles over a lone bracket.
_MARKUP = _XML | str.maketrans({"\\": "\\\\", "]": "&#93;"})
_JOINERS = "\u200c\u200d"  # invisible, yet part of the spelling of Persian and of Indic scripts


def visible(text: str) -> str:
    """One line, with control characters, surrogates and direction overrides written as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in _JOINERS else ascii(c)[1:-1] for c in text)


def lines_of(text: str) -> list[str]:
    """The text's own lines, each made visible."""
    return [visible(line.rstrip("\r").expandtabs(4)) for line in text.strip("\r\n").split("\n")]


def clip(text: str, limit: int) -> str:
    """One visible line that loses its end if it is too long."""
    text = visible(text[: limit + 1])
    return text if len(text) <= limit else text[: limit - 1] + "…"


def clip_middle(text: str, limit: int) -> str:
    """One visible line that loses its middle if it is too long, for a name or a path, whose end matters most."""
    text = visible(text)
    head = limit // 3
    return text if len(text) <= limit else f"{text[:head]}…{text[head + 1 - limit :]}"


def wrap(text: str, width: int, limit: int) -> list[str]:
    """At most `limit` visible lines of at most `width` characters."""
    kept = text[: 2 * width * limit]
    lines = [part for line in lines_of(kept) for part in textwrap.wrap(line, width, break_on_hyphens=False)]
    if lines and (len(lines) > limit or len(kept) < len(text)):
        lines = lines[:limit]
        lines[-1] = lines[-1][: width - 2] + " …"
    return lines


def xml(text: str) -> str:
    """Visible text, for the inside of an SVG element."""
    return text.translate(_XML)


def markup(text: str) -> str:
    """Any text, for the inside of a Graphviz markup label."""
    return visible(text).translate(_MARKUP)


def dot_tooltip(text: str) -> str:
    """Visible lines, for a DOT tooltip, which Graphviz unescapes twice."""
    return text.replace("&", "&amp;").replace("\\", "\\" * 4).replace("\n", "&#10;")
