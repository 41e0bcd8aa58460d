"""The lines that `lint=True` prints."""

import sys
from collections.abc import Hashable, Sequence

from fxdebug.calls import ranks
from fxdebug.schema.data import Frame
from fxdebug.text import clip, clip_middle


class LintLines:
    """Prints each lint once."""

    def __init__(self) -> None:
        self._told: set[Hashable] = set()

    def tell(self, kind: str, stack: Sequence[Frame], message: str, cause: Hashable = None) -> None:
        """`cause` tells apart the lints of one kind at one line."""
        where = f" at {clip_middle(stack[-1].file, 200)}:{stack[-1].line}" if stack else ""
        if (kind, where, cause) not in self._told and sys.stderr is not None:
            self._told.add((kind, where, cause))
            sys.stderr.write(f"fxdebug: {kind}{where}{ranks.on_rank(ranks.place()[0])}: {clip(message, 500)}\n")
