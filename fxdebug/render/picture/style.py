"""The picture's colours and outlines, and the part of a user's Graphviz attributes that is safe to use."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from fxdebug.render.view.mistakes import BEHIND_THE_CUT, WORDS
from fxdebug.render.view.tree import EDIT_WORDS

# Graphviz knows the widths of these without fonts installed. For Helvetica it often picks a much wider font.
SANS, MONO = "Arial", "Courier"
FAMILIES = {SANS: "Helvetica,Arial,sans-serif", MONO: "Menlo,Consolas,Courier,monospace"}
INK, MUTED, FAINT, LINE = "#1f2937", "#5b6675", "#9aa3af", "#8793a3"
RED, AMBER, VIOLET, WHITE = "#c62828", "#a15c00", "#7b2cbf", "#ffffff"
BLUE, ORANGE, GREEN, ICE = "#1d62d1", "#b93f06", "#17663a", "#1b6488"
TEXT_SIZE, SMALL_SIZE = 13, 11  # in pixels, and no text is smaller


@dataclass(frozen=True, slots=True)
class Look:
    """How one class of box is drawn. No two differ by colour alone."""

    legend: str
    fill: str
    border: str
    width: float = 1
    dashed: bool = False
    ink: str = INK
    muted: str = MUTED


LOOKS = {
    "failed": Look("failed", RED, "#7f1414", 3, ink=WHITE, muted=WHITE),
    "candidate": Look("possible origin", "#fdecea", RED, 2.5, dashed=True),
    "related": Look("related", "#fff3d6", "#d98a00", 2.5),
    "added": Look(EDIT_WORDS["added"], "#e4f5e9", GREEN, 2.5),
    "removed": Look(EDIT_WORDS["removed"], "#f3f4f6", MUTED, 1.5, dashed=True, ink=MUTED),
    "changed": Look(EDIT_WORDS["changed"], "#e8f0fe", BLUE, 1.5),
    "nonfinite": Look("holds NaN or inf", "#f5edff", VIOLET, 1.5, dashed=True),
    "large": Look("▲ far too large", "#ffe8d9", ORANGE, 1.5),
    "warning": Look("warning", "#fffbe0", "#b59a00", 1.5),
    "learning": Look(WORDS["learning"], "#e4f5e9", GREEN),
    "frozen": Look(WORDS["frozen"], "#eaf6fb", ICE),
    "cut_off": Look(WORDS["cut_off"], "#ffe8d9", ORANGE, 1.5, dashed=True),
    "outside": Look(WORDS["outside"], "#f5edff", VIOLET, 1.5),
    "stuck": Look(WORDS["stuck"], "#fffbe0", AMBER, 1.5),
    "unused": Look(WORDS["unused"], "#f3f4f6", MUTED),
    "unreached": Look(BEHIND_THE_CUT, "#f3f4f6", MUTED, dashed=True, ink=MUTED),
    "healthy": Look("ran", WHITE, LINE),
    "folded": Look("folded", "#e9f0fa", "#7089b0"),
    "skipped": Look("did not run", "#f3f4f6", "#c4c9d1", dashed=True, ink=FAINT, muted=FAINT),
}
PATH = Look("→ its path", WHITE, WHITE, 0, ink=VIOLET)

_COLOUR = r"(#[0-9a-fA-F]{6}([0-9a-fA-F]{2})?|[a-zA-Z]{3,24}\d{0,3}|[01]?\.?\d+([ ,]+[01]?\.?\d+){2})"
_STYLE = r"(filled|rounded|dashed|dotted|solid|bold|diagonals)"
_SHAPES = (
    "box|rect|rectangle|square|ellipse|oval|circle|doublecircle|egg|triangle|invtriangle|diamond|trapezium|"
    "invtrapezium|parallelogram|house|invhouse|pentagon|hexagon|septagon|octagon|doubleoctagon|tripleoctagon|"
    "Mdiamond|Msquare|Mcircle|star|cylinder|note|tab|folder|box3d|component|cds|plaintext|plain|none|underline"
)
# Reports are shared, so this lists what is allowed: no file, link, markup, id or class can pass.
_ALLOWED = {
    **dict.fromkeys(("color", "fillcolor", "bgcolor", "pencolor"), rf"{_COLOUR}(:{_COLOUR})?"),
    **dict.fromkeys(("penwidth", "width", "height", "margin"), r"\d(\.\d{1,3})?|\.\d{1,3}"),
    "fontcolor": _COLOUR,
    "fontname": r"[A-Za-z][A-Za-z0-9 -]{0,40}",
    "fontsize": r"([4-9]|[1-6]\d)(\.\d{1,3})?",
    "peripheries": r"[0-4]",
    "shape": _SHAPES,
    "style": rf"{_STYLE}(, ?{_STYLE}){{0,4}}",
}


def user_attributes(attributes: Mapping[str, str]) -> dict[str, str]:
    """The attributes that only restyle a box. `label` and `tooltip` are text, and are read where text is made."""
    safe = {
        key: value
        for key, value in sorted(attributes.items())
        if key in _ALLOWED and len(value) < 80 and re.fullmatch(_ALLOWED[key], value, re.ASCII)
    }
    if "style" in safe and "filled" not in safe["style"]:  # only a filled box catches the pointer
        safe["style"] += ",filled"
    return safe
