"""Print a report's summary: one screen, the conclusion first."""

import io
import itertools
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from fxdebug.render import sparklines, wording
from fxdebug.render.view.chart import shows_the_whole_job
from fxdebug.render.view.magnitudes import Magnitude, magnitudes_of
from fxdebug.render.view.mistakes import tally
from fxdebug.render.wording import headline
from fxdebug.schema.data import Failure, Frame, Node, Operand, Run
from fxdebug.schema.wording import flag_name, has_diverged, is_stored, title_of
from fxdebug.text import clip, clip_middle, lines_of, visible

__all__ = ["headline", "print_saved", "print_summary", "summary_text"]

Row = tuple[str, Text]  # a word for the margin, and the rest of the line

_MAX_OPERANDS, _MAX_LISTED, _MAX_MESSAGE_LINES, _MAX_LINE = 6, 5, 12, 2000
_MAX_EVIDENCE, _MAX_RELATED, _MAX_REMARKS = 12, 3, 2  # lines
_MAX_EXPLAINED_LINES = 3  # of an error that has a cause below it
_MAX_PATH, _MARGIN, _LEAST_WIDTH = 28, 16, 60  # characters
_WORD_STYLES = {"hint": "bold green", "warning": "bold yellow", "related": "yellow", "or from": "red"}
_WORD_STYLES |= {"cause": "bold red", "try": "bold green"}
_PLAIN = {"│": "|", "·": "*", "×": "x", "…": "...", "→": "->", "–": "-", "−": "-", "±": "+-"}
_PLAIN |= dict(zip(sparklines.BARS, "_.-:=+*#", strict=True))


def summary_text(run: Run, saved: Sequence[Path] = ()) -> str:
    """The summary without colour."""
    return _summary(run, saved).plain


def print_summary(run: Run, saved: Sequence[Path] = (), file: TextIO | None = None) -> None:
    """Print the summary, by default on stderr. A terminal gets it in colour, with the verdict wrapped to fit."""
    stream = sys.stderr if file is None else file
    columns = shutil.get_terminal_size().columns if _is_terminal(stream) else None
    _print(_summary(run, saved, columns), stream)


def print_saved(saved: Sequence[Path], file: TextIO | None = None) -> None:
    """Print the last lines of a summary that was printed before its files were saved."""
    if saved:
        _print(Text("\n").join([Text(), *_saved(saved), Text()]), sys.stderr if file is None else file)


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and hasattr(stream, "isatty") and stream.isatty()


def _print(summary: Text, stream: TextIO | None) -> None:
    if stream is None:  # as under pythonw
        return
    text = _coloured(summary) if _is_terminal(stream) else summary.plain
    # One write, so that the summaries of several ranks don't interleave.
    stream.write(_encodable(text, getattr(stream, "encoding", None) or "utf-8"))
    stream.flush()


def _coloured(summary: Text) -> str:
    buffer = io.StringIO()
    Console(file=buffer, force_terminal=True, force_jupyter=False).print(summary, soft_wrap=True, end="")
    return buffer.getvalue()


def _encodable(text: str, encoding: str) -> str:
    for symbol, plain in _PLAIN.items():
        if not symbol.encode(encoding, "ignore").decode(encoding):
            text = text.replace(symbol, plain)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _summary(run: Run, saved: Sequence[Path], columns: int | None = None) -> Text:
    body = _blocks_of_failure(run, run.failure, columns) if run.failure else [_aligned(_remarks(run, _MAX_LISTED))]
    blocks = [[_title(run)], *body, _saved(saved)]
    return Text("\n\n").join(Text("\n").join(block) for block in blocks if block) + Text("\n")


def _blocks_of_failure(run: Run, failure: Failure, columns: int | None) -> list[list[Text]]:
    """The line that failed, the cause with what to try, and then the evidence. The last two share one margin."""
    red = wording.red_node(run)
    source = list(_source(run, red.stack if red else (), failure.frames))
    if wording.is_an_error(failure):
        source += _error(failure, _MAX_EXPLAINED_LINES if failure.hints else _MAX_MESSAGE_LINES)
    said = wording.advice(run)
    above = _paragraphs((word, _wrapped(text, columns)) for word, text in said if word in wording.VERDICT_WORDS)
    below = _paragraphs([row for row in said if row[0] not in wording.VERDICT_WORDS][:_MAX_EVIDENCE])
    if red and _shows_tensors(run):
        below += _tensor_rows(run, failure, red)
    below += _paragraphs([("weights", tally(run)), *sparklines.rows(run)])
    below += _remarks(run, _MAX_REMARKS)
    lines = _aligned([*above, *below])
    verdict, evidence = lines[: len(above)], lines[len(above) :]
    if has_diverged(run):  # the line is only where it ended
        return [verdict, evidence, source]
    return [source, verdict, evidence]


def _wrapped(text: str, columns: int | None) -> str:
    """The text in lines that fit beside the margin. A log keeps it whole, to be searched."""
    if columns is None:
        return text
    width = max(columns - _MARGIN, _LEAST_WIDTH)
    return "\n".join(textwrap.fill(line, width, break_on_hyphens=False) for line in lines_of(text[:_MAX_LINE]))


def _shows_tensors(run: Run) -> bool:
    """Whether the red op's operands tell something. They don't where the cause lies in the job, or in a pass."""
    return not (shows_the_whole_job(run) or has_diverged(run) or run.edits is not None)


def _remarks(run: Run, limit: int) -> list[Row]:
    """The notes, and the warnings about the graph. Of two models that agree, no note is left out."""
    notes = wording.notes(run)
    shown = notes[:limit] if run.failure else notes
    rows = _paragraphs(("note", note) for note in shown)
    if len(notes) > len(shown):
        rows.append(("", Text(f"… and {wording.plural(len(notes) - len(shown), 'more note')}", "dim")))
    if not shows_the_whole_job(run):
        rows += _warnings(run, limit)
    return rows


def _title(run: Run) -> Text:
    title = Text.assemble(("fxdebug: ", "bold"), (headline(run), "bold red" if run.failure else "bold"))
    size = "" if run.failure else wording.plural(len(run.nodes), "node")
    if aside := wording.joined(wording.moment(run), size):
        title.append(f" ({aside})", "dim")
    return title


def _source(run: Run, stack: Sequence[Frame], inner: Sequence[Frame]) -> Iterator[Text]:
    """The red node's line; before it the user's own, if it is a library's; after it the line inside it."""
    inside = inner[-1:] if run.edits is None else wording.lines_to_show(run, inner)
    for frame in dict.fromkeys([*wording.lines_to_show(run, stack), *inside]):
        yield from _quoted(frame)
    for frame in (frame for frame in wording.reference_line(run) if frame not in stack[-1:]):
        yield from _quoted(frame, "the reference: ")


def _quoted(frame: Frame, whose: str = "") -> Iterator[Text]:
    """The frame's place, its code, and carets under the running expression."""
    yield Text.assemble(f"  {whose}", (wording.place(frame), "cyan"), f" in {clip(frame.function, 80)}")
    before, inside, after = wording.code_parts(frame, 110)
    if before or inside:
        yield Text.assemble((f"    {frame.line} │ ", "dim"), before, (inside, "bold"), after)
    if inside:
        margin = f"    {' ' * len(str(frame.line))} │ {' ' * cell_len(before)}"
        yield Text.assemble((margin, "dim"), ("^" * cell_len(inside), "bold red"))


def _error(failure: Failure, limit: int) -> Iterator[Text]:
    lines = lines_of(wording.error_line(failure))
    for number, line in enumerate(lines[:limit]):
        text = Text(f"  {clip(line, _MAX_LINE)}".rstrip())
        if number == 0 and failure.kind == "exception":
            text.stylize("bold red", 2, 2 + len(failure.error_type))
        yield text
    if len(lines) > limit:
        yield Text(f"  … and {wording.plural(len(lines) - limit, 'more line')}", "dim")


def _tensor_rows(run: Run, failure: Failure, red: Node) -> list[Row]:
    """The operands, the related nodes and the other possible origins, in shared columns, and the bad values."""
    nodes, magnitudes = {node.name: node for node in run.nodes}, magnitudes_of(run)
    operands, more = wording.operands(failure, red, nodes, _MAX_OPERANDS)
    listed = {failure.node, *(operand.node for operand in operands)}
    related = [Operand("related", name) for name in failure.related if name not in listed]
    candidates = [Operand("or from", name) for name in failure.candidates if name != failure.node]
    entries = [*operands, *related[:_MAX_RELATED], *candidates[:_MAX_LISTED]]
    shown = [nodes[entry.node] for entry in entries]
    with_device = len({tensor.device for node in shown for tensor in node.outputs}) > 1
    names = _padded([Text(name, "bold") for name in _short_names(shown, nodes)])
    shapes = _padded([_tensor(nodes[entry.node], entry.dims, with_device) for entry in entries])
    ranges = [_range(magnitudes.on_the_way(node)[0], "  ") for node in shown]
    computed = [span for span, node in zip(ranges, shown, strict=True) if not is_stored(node)]
    ranges = _padded(ranges, computed)  # nothing follows a weight's, which is the longest
    rows = []
    for index, node in enumerate(shown):
        about = _provenance(node, nodes)
        if index >= len(operands) and node.module and not is_stored(node):
            about = f"in {clip_middle(node.module, 80)}, {about}"
        text = Text.assemble(names[index], "  ", shapes[index], ranges[index], "   ", (about, "dim"))
        text.rstrip()
        rows.append((clip(entries[index].role, 20) or "input", text))
    if more:
        rows.insert(len(operands), ("", Text(f"… and {more:,} more", "dim")))
    if failure.kind == "mismatch" and (own := magnitudes.of_value(red)):
        rows.insert(len(operands), ("result" if red.inputs else "itself", _range(own)))
    if arrived := magnitudes.on_the_way(red)[1]:
        verb = "arrives with " if failure.kind == "mismatch" else "arrives as "
        rows.append(("gradient", Text.assemble(verb, _range(arrived))))
    if failure.bad_values and (values := wording.bad_values(failure.bad_values, failure.phase)):
        rows.append(("values", Text(clip(values, _MAX_LINE))))
    return rows


def _range(magnitude: Magnitude | None, indent: str = "") -> Text:
    if magnitude is None:
        return Text()
    return Text(indent + magnitude.text, "bold yellow" if magnitude.is_far else "")


def _short_names(listed: Sequence[Node], nodes: dict[str, Node]) -> list[str]:
    """The nodes' names, with a deep parameter's path shortened, which would push every row's shape off the screen."""
    names = [title_of(node, nodes) for node in listed]
    deep = [name for node, name in zip(listed, names, strict=True) if is_stored(node) and len(name) > _MAX_PATH]
    return [clip_middle(_telling_parts(name, deep) if name in deep else name, 60) for name in names]


def _telling_parts(path: str, others: Sequence[str]) -> str:
    """A path's last two parts, and the last one in which it differs from each of the others."""
    parts = path.split(".")[::-1]
    kept = {0, 1, 2} if parts[1:2] == ["default"] else {0, 1}  # an adapter's name says nothing
    for other in others:
        pairs = enumerate(itertools.zip_longest(parts, other.split(".")[::-1]))
        kept.add(next((at for at, (mine, theirs) in pairs if mine != theirs), 0))
    kept |= {at + 1 for at in kept if parts[at : at + 1] and parts[at].isdigit()}
    runs = itertools.groupby(reversed(range(len(parts))), kept.__contains__)
    return "".join(".".join(parts[at] for at in run) if is_kept else "…" for is_kept, run in runs)


def _padded(column: list[Text], like: list[Text] | None = None) -> list[Text]:
    """The texts, padded to the widest of `like`, which is by default the column itself."""
    if like is None:
        like = column
    width = max((text.cell_len for text in like), default=0)
    return [text + Text(" " * (width - text.cell_len)) for text in column]


def _tensor(node: Node, dims: Sequence[int], with_device: bool) -> Text:
    text = Text()
    if not node.outputs:
        return text
    tensor = node.outputs[0]
    for part, marked in wording.shape_parts(tensor, dims):
        text.append(part, "bold red" if marked else "")
    if "tensor_type" in node.facts:
        text.append(f" {clip(node.facts['tensor_type'], 40)}")
    if with_device:
        text.append(f" on {clip(tensor.device, 20)}")
    if tensor.flag:
        text.append(f" {flag_name(tensor.flag)}", "bold magenta")
    return text


def _provenance(node: Node, nodes: dict[str, Node]) -> str:
    """`from flatten of f32[8,32,7,7], net.py:30`."""
    if node.op == "placeholder":
        return "passed in"
    if is_stored(node):
        return {"buffer": "a buffer", "constant": "made outside the graph"}.get(node.kind, "")
    maker = nodes[node.inputs[0]] if node.kind == "piece" and node.inputs else node
    text = f"from {clip(wording.operation(maker), 60)}"
    if maker is not node:
        text = f"{wording.operation(node)} {text}"
    given = min((nodes[name] for name in maker.inputs), key=_says_little, default=None)
    if given and given.outputs:
        text += f" of {wording.shape(given.outputs[0])}"
    return wording.joined(text, wording.place_of(maker))


def _says_little(operand: Node) -> tuple[bool, bool]:
    """A sort key that puts the data before a weight, a scalar or a condition."""
    return is_stored(operand), any(tensor.dtype == "bool" or not tensor.shape for tensor in operand.outputs)


def _paragraphs(rows: Iterable[wording.Row]) -> list[Row]:
    """A row for each line of the texts, with the word beside the first. An empty text gets none."""
    return [
        ("" if number else word, Text(clip(line, _MAX_LINE)))
        for word, text in rows
        if text
        for number, line in enumerate(lines_of(text)[:_MAX_MESSAGE_LINES])
    ]


def _warnings(run: Run, limit: int) -> Iterator[Row]:
    nodes = {node.name: node for node in run.nodes}
    for lint in run.lints[:limit]:
        place = wording.place_of(nodes[lint.node])
        where = "" if f"{place} " in f"{lint.message} " else f"  {place}"
        yield "warning", Text.assemble(clip(lint.message, _MAX_LINE), (where, "dim"))
    if len(run.lints) > limit:
        yield "", Text(f"… and {wording.plural(len(run.lints) - limit, 'more warning')}", "dim")


def _aligned(rows: list[Row]) -> list[Text]:
    words = _padded([Text(word, _WORD_STYLES.get(word, "dim")) for word, _ in rows])
    return [Text.assemble("  ", word, "  ", text) for word, (_, text) in zip(words, rows, strict=True)]


def _saved(paths: Sequence[Path]) -> list[Text]:
    if not paths:
        return []
    first, *others = map(Path, paths)
    alike = [path for path in others if path.with_suffix("") == first.with_suffix("")]
    suffixes = f" ({', '.join(visible(path.suffix) for path in alike)})" if alike else ""
    lines = [Text.assemble("  saved ", (visible(str(first)), "bold cyan"), suffixes)]
    return lines + [Text(f"  saved {visible(str(path))}") for path in others if path not in alike]
