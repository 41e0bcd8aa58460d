"""`fxdebug inspect`: browse or search saved tensors."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from fxdebug.commands.errors import BadInput
from fxdebug.console import say
from fxdebug.text import visible

if TYPE_CHECKING:
    import torch

SUMMARY = "Look into saved tensors."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, help="a .safetensors file or a .npy dump")
    parser.add_argument("--tensor", metavar="NAME", help="only this tensor of the file")
    parser.add_argument(
        "--check",
        metavar="CHECKER",
        help="print the matching coordinates, with no prompt: nan, inf, positive_inf, negative_inf, "
        "abnormal, finite, normal, negative, positive or zero",
    )


def execute(options: argparse.Namespace) -> int:
    from fxdebug.commands.tensors import read_tensors
    from fxdebug.probes.checkers import CHECKERS

    if options.check is not None and options.check not in CHECKERS:
        raise BadInput(f"unknown checker {options.check!r}; choose from {', '.join(CHECKERS)}")
    tensors = read_tensors(options.file)
    if options.tensor is not None:
        if options.tensor not in tensors:
            held = ", ".join(list(tensors)[:20]) + (", ..." if len(tensors) > 20 else "")
            raise BadInput(f"{options.file}: holds no tensor {options.tensor!r}, only {held}")
        tensors = {options.tensor: tensors[options.tensor]}
    if options.check is None:
        _browse(tensors)
    else:
        _check(tensors, options.check)
    return 0


def _browse(tensors: "dict[str, torch.Tensor]") -> None:
    from fxdebug.probes.inspector import TensorInspector
    from fxdebug.tensors.arrays import flag_of, short_form

    if len(tensors) > 1:
        for name, tensor in tensors.items():
            say(f"{visible(name)}  {short_form(tensor)} {flag_of(tensor) or 'finite'}")
        say("")
    for name, tensor in tensors.items():
        TensorInspector(tensor).interactive_print(name)


def _check(tensors: "dict[str, torch.Tensor]", checker: str) -> None:
    from fxdebug.probes.inspector import TensorInspector
    from fxdebug.tensors.arrays import short_form

    for name, tensor in tensors.items():
        found = TensorInspector(tensor).check_value(checker)
        count = f"{visible(name)} {short_form(tensor)}: {len(found)} of {tensor.numel()} {checker}"
        say("\n".join([count, *(f"  {coordinates}" for coordinates in found)]))
