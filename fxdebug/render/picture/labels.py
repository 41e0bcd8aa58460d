"""Write the text inside the picture's boxes, as Graphviz markup."""

import html
import re
from collections.abc import Iterable, Sequence

from fxdebug.render import wording
from fxdebug.render.picture import style
from fxdebug.render.picture.style import Look
from fxdebug.render.view.magnitudes import Magnitude
from fxdebug.render.view.tree import Edge, Group, Item, Leaf, edit_marks, marks_of
from fxdebug.schema.data import Failure, Flag, Lint, Node, Operand, TensorInfo
from fxdebug.schema.wording import flag_name, is_stored, name_of
from fxdebug.text import clip, clip_middle, markup, wrap

_NAME_WIDTH, _RED_WIDTH, _ROW = 44, 56, 34  # characters
_MAX_TENSORS = 3
_TAG = re.compile("<[^>]*>")


class Markup(str):
    """A whole label in Graphviz's markup language, as opposed to plain text."""


def font(text: str, colour: str = "", size: float = 0, *, bold: bool = False, mono: bool = False) -> str:
    """Any text as markup. What isn't given is inherited."""
    if not text:
        return ""
    inner = f"<B>{markup(text)}</B>" if bold else markup(text)
    settings = {"COLOR": colour, "POINT-SIZE": f"{size:g}" if size else "", "FACE": style.MONO if mono else ""}
    given = "".join(f' {key}="{value}"' for key, value in settings.items() if value)
    return f"<FONT{given}>{inner}</FONT>" if given else inner


def cell(content: str, settings: str) -> str:
    """One cell of a table."""
    return f"<TD {settings}>{content}</TD>"


def table(rows: Iterable[str], settings: str = 'BORDER="0" CELLSPACING="0" CELLPADDING="0"') -> str:
    """A table, from rows of cells."""
    body = "".join(f"<TR>{row}</TR>" for row in rows if row)
    return f"<TABLE {settings}>{body or '<TR><TD></TD></TR>'}</TABLE>"


def line(*contents: str, align: str = "CENTER") -> str:
    """A row of text whose parts are set a little apart."""
    text = "  ".join(part for part in contents if part)
    return cell(text, f'ALIGN="{align}"') if text else ""


def _lines(*contents: str, width: int, between: str = "  ") -> list[str]:
    """Rows of about `width` characters at most, since a wide box costs more of the screen than a high one."""
    rows: list[str] = []
    for part in filter(None, contents):
        if rows and len(html.unescape(_TAG.sub("", rows[-1] + between + part))) <= width:
            rows[-1] += between + part
        else:
            rows.append(part)
    return list(map(line, rows))


def shape(tensor: TensorInfo, dims: Sequence[int] = (), colour: str = "", strong: str = "", size: float = 0) -> str:
    """`f32[2,3]`, with the dimensions that disagree in bold."""
    return "".join(
        font(text, strong if marked else colour, size, bold=marked)
        for text, marked in wording.shape_parts(tensor, dims)
    )


def _flag(flag: Flag | None, look: Look, suffix: str = "", size: float = style.SMALL_SIZE) -> str:
    if flag is None:
        return ""
    mask = flag == "-inf" and look.border != style.VIOLET
    colour = look.muted if mask or look.ink != style.INK else style.VIOLET
    return font(flag_name(flag) + suffix, colour, size, bold=True)


def _tensors(tensors: Sequence[TensorInfo], look: Look, size: float = style.SMALL_SIZE) -> list[str]:
    parts = []
    for tensor in tensors[:_MAX_TENSORS]:
        parts += [shape(tensor, size=size), _flag(tensor.flag, look, size=size)]
    if len(tensors) > _MAX_TENSORS:
        parts.append(font(f"+{len(tensors) - _MAX_TENSORS:,} more", look.muted, size))
    return parts


def _magnitude(magnitude: Magnitude | None, look: Look, size: float = style.SMALL_SIZE, lead: str = "") -> str:
    if magnitude is None:
        return ""
    if not magnitude.is_far:
        return font(lead + magnitude.text, look.muted, size)
    return font(f"▲ {lead}{magnitude.text}", style.ORANGE if look.ink == style.INK else look.ink, size, bold=True)


def _is_long(magnitude: Magnitude | None) -> bool:
    """Whether it needs a row of its own."""
    return magnitude is not None and len(magnitude.text) > _NAME_WIDTH // 2


def _results(leaf: Leaf, look: Look, size: float = style.SMALL_SIZE, lead: str = "") -> list[str]:
    """The rows of a node's outputs and of its gradients. A short range stands beside its shape."""
    gradients = [tensor for tensor in leaf.node.gradients if tensor]
    forward = [lead, *_tensors(leaf.node.outputs, look, size)]
    backward = [font(" grad", look.muted, size), *_tensors(gradients, look, size)] if gradients else []
    span, gradient_span = _magnitude(leaf.magnitude, look, size), _magnitude(leaf.gradient_magnitude, look, size)
    is_long = _is_long(leaf.magnitude)
    if gradient_span:
        rows = [line(*forward), line(span)] if is_long else [line(*forward, span)]
        return [*rows, line(*backward, gradient_span)]
    return [line(*forward, *backward), line(span)] if is_long else [line(*forward, span, *backward)]


def _growth(item: Item, look: Look) -> str:
    times = item.norms.growth
    return _magnitude(Magnitude(wording.growth(times), times, is_far=True), look) if times else ""


def _marks(item: Item, look: Look, size: float = style.SMALL_SIZE) -> list[str]:
    """The states of a mistake's weights, each in its own colour."""
    is_red = look is style.LOOKS["failed"]
    return [
        font(text, look.ink if is_red else style.LOOKS[state].border, size, bold=state != "unreached")
        for state, text in marks_of(item).items()
    ]


def _edit_marks(item: Item, look: Look, size: float = style.SMALL_SIZE) -> list[str]:
    is_red = look is style.LOOKS["failed"]
    marks = edit_marks(item).items()
    return [font(text, look.ink if is_red else style.LOOKS[kind].border, size, bold=True) for kind, text in marks]


def _code(leaf: Leaf, look: Look, size: float = style.SMALL_SIZE) -> list[str]:
    """The lines of generated code of a node that a pass has touched."""
    lines = wording.edit_lines(leaf.edit, _RED_WIDTH) if leaf.edit else []
    return [line(font(text, look.muted, size, mono=True), align="LEFT") for text in lines]


def _remarks(description: str, lints: Sequence[Lint], look: Look) -> list[str]:
    rows = [line(font(text, look.muted, style.SMALL_SIZE)) for text in wrap(description, _NAME_WIDTH, 3)]
    for lint in lints[:2]:
        warning = wrap(f"warning: {lint.message}", _NAME_WIDTH + 6, 3)
        rows += [line(font(text, style.AMBER, style.SMALL_SIZE)) for text in warning]
    if len(lints) > 2:
        rows.append(line(font(f"… and {len(lints) - 2:,} more", style.AMBER, style.SMALL_SIZE)))
    return rows


def _title(leaf: Leaf) -> str:
    title = leaf.title
    if is_stored(leaf.node) and len(title) > _NAME_WIDTH // 2 and not leaf.node.label:
        title = ".".join(title.split(".")[-2:])
    return clip_middle(leaf.node.attributes.get("label") or title, _NAME_WIDTH)


def _unless_said(what: str, title: str) -> str:
    """The op, unless the name is only the op's with a number."""
    return "" if what in (title, title.rstrip("0123456789").removesuffix("_")) else what


def _what(leaf: Leaf) -> str:
    """The class of the module that the node stands for, or else its op."""
    return clip(leaf.owner.type if leaf.owner and leaf.owner.type else wording.operation(leaf.node), _NAME_WIDTH)


def brief_label(item: Item, look: Look, *, with_module: bool = False) -> Markup:
    """A box of a mistake's picture. It has a row or two, so that a whole training step fits the screen."""
    small, tag = style.SMALL_SIZE, ""
    if isinstance(item, Leaf):
        title, about = _title(item), item.node.description
        details = [_unless_said(_what(item), title), *map(wording.flagged_shape, item.node.outputs[:1])]
        if with_module and item.node.module:
            details.append(f"in {clip_middle(item.node.module, _NAME_WIDTH)}")
        if item.role == "related":
            tag = font("RELATED", style.AMBER, small, bold=True)
    else:
        title = clip_middle(_users_label(item) or item.title, _NAME_WIDTH)
        about = item.module.description if item.module else ""
        details = [clip(item.subtitle, _NAME_WIDTH - 12), f"· {wording.plural(item.count, 'node')}"]
    muted = [font(text, look.muted, small) for text in details]
    rows = _lines(font(title, bold=True), *muted, *_marks(item, look), tag, width=_NAME_WIDTH)
    return Markup(table([*rows, *_remarks(about, (), look)]))


def leaf_label(leaf: Leaf, look: Look, *, with_module: bool = False) -> Markup:
    """A node's name, op and shapes, with its parameters and its gradients."""
    node, small, title = leaf.node, style.SMALL_SIZE, _title(leaf)
    what = _what(leaf)
    if leaf.owner and node.label and node.label != leaf.title:
        what = f"{what} → {clip(node.label, _NAME_WIDTH)}"
    tag = style.LOOKS[leaf.role].legend if leaf.role in ("related", "candidate") else ""
    tag = font(tag.upper(), style.AMBER if leaf.role == "related" else style.RED, small, bold=True)
    what = font(_unless_said(what, title), look.muted, small)
    rows = _lines(font(title, bold=True), what, tag, *_edit_marks(leaf, look), width=_ROW)
    rows += _code(leaf, look)
    if with_module and node.module:
        rows.append(line(font(f"in {clip_middle(node.module, _NAME_WIDTH)}", look.muted, small)))
    rows += [*_results(leaf, look), *_parameters(leaf, look), *_remarks(node.description, leaf.lints, look)]
    return Markup(table(rows))


def _parameters(leaf: Leaf, look: Look) -> list[str]:
    """The parameters inside a node, two to a row, those with a flag first."""
    parameters = sorted(leaf.parameters, key=lambda node: not any(tensor.flag for tensor in node.outputs))
    size, parts = style.SMALL_SIZE, []
    for node in parameters[:2]:
        name = clip_middle(name_of(node).removeprefix(f"{leaf.node.module}."), 28)
        for tensor in node.outputs[:1]:
            parts += [font(f"{name} {wording.shape(tensor)}", look.muted, size), _flag(tensor.flag, look)]
        parts += [_flag(tensor.flag, look, " grad") for tensor in node.gradients[:1] if tensor]
    more = font(f"+{len(parameters) - 2:,}", look.muted, size) if len(parameters) > 2 else ""
    return [line(*parts, more), line(_growth(leaf, look)) if parameters else ""]


def fold_label(group: Group, look: Look) -> Markup:
    """What a closed group is, how many nodes it holds, what leaves it and the worst flag inside."""
    small, module = style.SMALL_SIZE, group.module
    title = clip_middle(_users_label(group) or group.title, _NAME_WIDTH)
    shown = {tensor.flag for tensor in group.outputs}
    span = _magnitude(group.magnitude, look)
    beside, below = ("", span) if _is_long(group.magnitude) else (span, "")
    rows = [
        *_lines(font(title, bold=True), font(clip(group.subtitle, _NAME_WIDTH - 12), look.muted, small), width=_ROW),
        line(
            *_tensors(group.outputs[:2], look),
            font("…" if len(group.outputs) > 2 else "", look.muted, small),
            beside,
            _flag(None if group.flag in shown else group.flag, look, " inside"),
            _flag(group.gradient_flag, look, " grad"),
            font(f"· {wording.plural(group.count, 'node')}", look.muted, small),
            font(wording.plural(len(group.lints), "warning"), style.AMBER, small, bold=True) if group.lints else "",
        ),
        line(below, _magnitude(group.gradient_magnitude, look, lead="grad ")),
        line(_growth(group, look), *_edit_marks(group, look)),
        *_remarks(module.description if module else "", (), look),
    ]
    return Markup(table(rows))


def _users_label(group: Group) -> str:
    return group.module.attributes.get("label", "") if group.module else ""


def outline_label(group: Group, *, whole_path: bool = False) -> Markup:
    """The name and class of an open module, or the name of a step's part."""
    module = group.module
    name = module.path if module and whole_path else group.title
    title = _users_label(group) or name
    heading = line(
        font(clip_middle(title, _NAME_WIDTH), bold=True),
        font(_unless_said(clip(group.subtitle, _NAME_WIDTH), title), style.MUTED),
        align="LEFT",
    )
    notes = wrap(module.description if module else "", _NAME_WIDTH + 16, 2)
    return Markup(table([heading, *(line(font(text, style.MUTED), align="LEFT") for text in notes)]))


def red_label(leaf: Leaf, failure: Failure, nodes: dict[str, Node], verdict: str) -> Markup:
    """The failed node: its line, its inputs' shapes and what went wrong."""
    node, look, title, size = leaf.node, style.LOOKS["failed"], _title(leaf), style.TEXT_SIZE
    what = clip(wording.operation(node), _NAME_WIDTH)
    operands, more = wording.operands(failure, node, nodes, wording.OPERANDS_IN_A_BOX)
    has_ended = failure.kind != "exception"  # an op that raised has sent no gradient to its operands
    inputs = [
        _operand(operand, nodes[operand.node], size, is_first=operand is operands[0], sent_gradients=has_ended)
        for operand in operands
        if nodes[operand.node].outputs
    ]
    if more:
        inputs.append(font(f"+{more:,} more"))
    rows = [
        *_lines(
            font(f"× {title}", size=size + 4, bold=True),
            font(_unless_said(what, title)),
            font(wording.place_of(node)),
            *_edit_marks(leaf, look, size),
            width=_RED_WIDTH - 4,
        ),
        *_code(leaf, look, size),
        *_lines(*inputs, width=_RED_WIDTH + 6, between="  ·  "),
    ]
    if node.outputs:
        rows += _results(leaf, look, size, font("out"))
    rows.append(line(*_marks(leaf, look, size)))
    rows += [line(font(text)) for text in wrap(node.description, _RED_WIDTH, 2)]
    rows.append(cell("", 'HEIGHT="5"'))
    rows += [line(font(text, bold=True)) for text in wrap(verdict, _RED_WIDTH, 3)]
    return Markup(table(rows))


def _operand(operand: Operand, node: Node, size: float, *, is_first: bool, sent_gradients: bool) -> str:
    """`weight f32[4,3] NaN`. Of operands that have no roles, the first begins with `in`."""
    look, tensor = style.LOOKS["failed"], node.outputs[0]
    text = shape(tensor, operand.dims)
    if operand.role:
        text = font(f"{clip(operand.role, 24)} ") + text
    elif is_first:
        text = f"in {text}"
    if tensor.flag:
        text += f" {_flag(tensor.flag, look, size=size)}"
    gradient = node.gradients[0] if node.gradients else None
    if gradient and gradient.flag and sent_gradients:
        text += f" {_flag(gradient.flag, look, ' grad', size)}"
    return text


def operand_label(edge: Edge, positions: str) -> Markup | None:
    """For an edge into the red node: its place among the arguments, and its shape."""
    if edge.tensor is None:
        return None
    order = font(f" {positions}: " if positions else " ", style.MUTED)
    return Markup(table([line(order + shape(edge.tensor, edge.dims, style.INK, style.RED) + " ")]))
