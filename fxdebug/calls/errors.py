"""The exception that a NaN or inf raises, and the note that ties an exception to its report."""

NOTE_PREFIX = "fxdebug: "


class NonFiniteError(FloatingPointError):
    """A NaN or inf reached a checked call's output, or a leaf's gradient."""

    __module__ = "fxdebug"


def is_reported(error: BaseException) -> bool:
    """Whether this exception already has its report, so that an enclosing check adds none."""
    notes = getattr(error, "__notes__", ())
    return isinstance(notes, list) and any(isinstance(note, str) and note.startswith(NOTE_PREFIX) for note in notes)
