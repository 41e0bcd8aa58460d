"""Spell torch's functions, and the constructors of its stock modules, as source code."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxdebug.compat import OpOverload, OpOverloadPacket

_NAMESPACES = ("torch.nn.functional", "torch", "torch.Tensor", "torch.linalg", "torch.fft", "torch.special")


def function_name(func: Any) -> str | None:
    """A dotted name under which a process with torch alone finds `func`, if there is one."""
    if isinstance(func, OpOverload | OpOverloadPacket):
        return f"torch.ops.{func}" if str(func).startswith(("aten.", "prims.")) else None
    name = getattr(func, "__name__", "")
    if getattr(operator, name, None) is func:
        return f"operator.{name}"
    if name in ("__get__", "__set__"):
        descriptor = getattr(func, "__self__", None)
        attribute = getattr(getattr(descriptor, "fget", descriptor), "__name__", "")
        return f"torch.Tensor.{attribute}.{name}" if hasattr(torch.Tensor, attribute) else None
    home = getattr(func, "__module__", None) or ""
    bare = name.removeprefix("_").split("_", 1)[-1]  # linalg_cholesky is torch.linalg.cholesky
    guesses = [f"{space}.{word}" for word in (name, bare) for space in _NAMESPACES]
    if home.partition(".")[0] == "torch":
        guesses.append(f"{home}.{name}")
    for guess in guesses:
        if _look_up(guess) is func:
            return guess
    return torch.overrides.resolve_name(func) if name else None


def _look_up(dotted: str) -> object:
    found: object = torch
    for part in dotted.split(".")[1:]:
        found = getattr(found, part, None)
    return found


def parameter_names(func: Any) -> list[str]:
    """The names of the leading positional parameters, as far as torch tells them."""
    if isinstance(func, nn.Module):
        func = func.forward
    elif not inspect.isfunction(func):
        func = torch.overrides.get_testing_overrides().get(func, func)  # builtins have no signature
    try:
        parameters = inspect.signature(func).parameters.values()
    except (TypeError, ValueError):
        return []
    return ["input" if p.name == "self" else p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def constructor(module: nn.Module, spell: Callable[[Any], str]) -> str | None:
    """An expression that builds a stock module afresh, or None if no faithful one is found."""
    try:
        if repr(_rebuilt(module)) != repr(module):
            return None
    except (AttributeError, LookupError, TypeError, ValueError, AssertionError):
        return None
    args, kwargs = _arguments(module)
    words = [*map(spell, args), *(f"{key}={spell(value)}" for key, value in kwargs.items())]
    return f"torch.nn.{type(module).__name__}({', '.join(words)})"


def _rebuilt(value: Any) -> Any:
    """A module built afresh on the meta device, where it takes no memory and draws no random numbers."""
    if not isinstance(value, nn.Module):
        return value
    cls = type(value)
    if getattr(nn, cls.__name__, None) is not cls:
        raise TypeError(f"{cls.__name__} is not one of torch.nn's modules")
    args, kwargs = _arguments(value)
    device = {"device": "meta"} if "device" in _parameters(value) else {}
    return cls(*map(_rebuilt, args), **{key: _rebuilt(item) for key, item in kwargs.items()}, **device)


def _parameters(module: nn.Module) -> dict[str, inspect.Parameter]:
    if not isinstance(module, nn.RNNBase):
        return dict(inspect.signature(type(module)).parameters)
    # The recurrent modules take *args and **kwargs, and choose the mode themselves.
    return {name: p for name, p in inspect.signature(nn.RNNBase).parameters.items() if name != "mode"}


def _arguments(module: Any) -> tuple[list[Any], dict[str, Any]]:
    """The constructor's arguments. Most modules keep each under its own name; `_KEPT_ELSEWHERE` knows the rest."""
    if isinstance(module, nn.Sequential):
        return list(module), {}
    defaults = {name: parameter.default for name, parameter in _parameters(module).items()}
    given = {name: getattr(module, name) for name in defaults if hasattr(module, name)}
    if "bias" in given:
        given["bias"] = given["bias"] is not None and given["bias"] is not False
    for kinds, rule in _KEPT_ELSEWHERE:
        if isinstance(module, kinds):
            given |= rule(module)
    return [], {name: value for name, value in given.items() if value != defaults.get(name)}


def _attention(module: Any) -> dict[str, Any]:
    return {"bias": module.in_proj_bias is not None, "add_bias_kv": module.bias_k is not None}


def _transformer_layer(layer: Any) -> dict[str, Any]:
    return {
        "d_model": layer.self_attn.embed_dim,
        "nhead": layer.self_attn.num_heads,
        "dim_feedforward": layer.linear1.out_features,
        "dropout": layer.dropout.p,
        "layer_norm_eps": layer.norm1.eps,
        "batch_first": layer.self_attn.batch_first,
        "bias": layer.linear1.bias is not None,
    }


def _transformer_stack(stack: Any) -> dict[str, Any]:
    return {"encoder_layer" if isinstance(stack, nn.TransformerEncoder) else "decoder_layer": stack.layers[0]}


def _transformer(module: Any) -> dict[str, Any]:
    return {"custom_encoder": module.encoder, "custom_decoder": module.decoder}


_KEPT_ELSEWHERE: tuple[tuple[Any, Callable[[Any], dict[str, Any]]], ...] = (
    (nn.RNN, lambda rnn: {"nonlinearity": rnn.nonlinearity}),
    (nn.MultiheadAttention, _attention),
    ((nn.TransformerEncoderLayer, nn.TransformerDecoderLayer), _transformer_layer),
    ((nn.TransformerEncoder, nn.TransformerDecoder), _transformer_stack),
    (nn.Transformer, _transformer),
)
