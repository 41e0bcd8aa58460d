"""What the analysis knows of torch's ops by name: their families and their parameters."""

from fxdebug.schema.data import Node


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _in_each_rank(*stems: str) -> frozenset[str]:
    return frozenset(f"{stem}{rank}d" for stem in stems for rank in (1, 2, 3))


CONVOLUTIONS = _in_each_rank("conv", "conv_transpose") | {"convolution"}
POOLS = _in_each_rank("max_pool", "avg_pool", "lp_pool")
MATMULS = names("matmul rmatmul mm bmm mv dot addmm baddbmm")
RECURRENT = names("lstm gru rnn_tanh rnn_relu")
CELLS = names("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
NORMS = names("batch_norm instance_norm group_norm layer_norm rms_norm")
TRANSPOSES = names("transpose swapaxes swapdims t T mT H mH adjoint permute movedim moveaxis")
RESHAPES = names("view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze")
SPLITS = names("split split_with_sizes chunk tensor_split unbind hsplit vsplit dsplit")
CASTS = names("to type type_as float double half bfloat16 long int short byte char bool cpu cuda")
COPIES = names("contiguous clone detach data alias requires_grad probe rewritten")
SLICES = names("getitem slice select narrow index index_select masked_select gather")
REDUCTIONS = names("""
    sum nansum mean nanmean prod std var std_mean var_mean amax amin max min argmax argmin median logsumexp
    norm vector_norm any all count_nonzero
""")
# These take only a dtype and a device from their tensor operand, if they have one.
FACTORIES = names("""
    zeros ones empty full rand randn randint arange linspace eye tensor as_tensor new_zeros new_ones new_empty
    new_full new_tensor
""")
BROADCASTING = names("""
    add sub rsub mul div rdiv pow rpow floor_divide remainder fmod maximum minimum max min atan2 hypot xlogy
    logaddexp lerp addcmul addcdiv where masked_fill clamp eq ne lt le gt ge and or xor logical_and logical_or
    logical_xor bitwise_and bitwise_or bitwise_xor isclose cosine_similarity pairwise_distance
    broadcast_tensors
""")
ACTIVATIONS = names("""
    relu relu6 leaky_relu gelu silu elu selu mish tanh sigmoid softplus hardtanh dropout exp log sqrt rsqrt
    abs neg square sin cos
""")
CLASS_LOSSES = names("cross_entropy nll_loss")
PAIR_LOSSES = names("""
    mse_loss l1_loss smooth_l1_loss huber_loss kl_div poisson_nll_loss binary_cross_entropy
    binary_cross_entropy_with_logits
""")
MULTI_HEAD = "multi_head_attention_forward"
ATTENTION = "scaled_dot_product_attention"
WITH_WEIGHTS = CONVOLUTIONS | MATMULS | NORMS | RECURRENT | {"linear", "embedding", MULTI_HEAD}

# What an exported graph calls the same ops.
_ALIASES = {
    "to_copy": "to",
    "unsafe_view": "view",
    "safe_softmax": "softmax",
    "cross_entropy_loss": "cross_entropy",
    "nll_loss_forward": "nll_loss",
    "nll_loss_nd": "nll_loss",
    "native_layer_norm": "layer_norm",
    "native_group_norm": "group_norm",
    "native_batch_norm": "batch_norm",
    "native_batch_norm_legit": "batch_norm",
    "native_batch_norm_legit_functional": "batch_norm",
    "native_batch_norm_legit_no_training": "batch_norm",
    **{f"{pool}_with_indices": pool for pool in _in_each_rank("max_pool")},
    "cholesky_ex": "cholesky",
}

_PARAMETERS: list[tuple[frozenset[str], str]] = [
    (BROADCASTING | MATMULS | names("view_as reshape_as expand_as type_as"), "input other"),
    (REDUCTIONS | SPLITS | names("softmax log_softmax squeeze unsqueeze cumsum"), "input dim"),
    (CONVOLUTIONS, "input weight bias stride padding dilation groups"),
    (_in_each_rank("conv_transpose"), "input weight bias stride padding output_padding groups dilation"),
    (names("convolution"), "input weight bias stride padding dilation transposed output_padding groups"),
    (POOLS, "input kernel_size stride padding"),
    (names("linear"), "input weight bias"),
    (names("bilinear"), "input1 input2 weight bias"),
    (names("addmm baddbmm"), "bias input other"),
    (names("rmatmul"), "other input"),
    (names("einsum"), "equation operands"),
    (names("cat stack hstack vstack"), "tensors dim"),
    (names("split split_with_sizes chunk tensor_split"), "input sections dim"),
    (names("unflatten"), "input dim sizes"),
    (names("norm vector_norm"), "input p dim"),
    (names("topk"), "input k dim"),
    (names("where"), "condition input other"),
    (names("masked_fill masked_select masked_scatter"), "input mask value"),
    (names("getitem setitem index index_put"), "input index value"),
    (names("copy"), "input value"),
    (names("select index_select gather scatter scatter_add scatter_reduce index_add"), "input dim index src"),
    (names("embedding embedding_bag"), "input weight"),
    (names("one_hot"), "input num_classes"),
    (names("batch_norm instance_norm"), "input running_mean running_var weight bias training"),
    (names("layer_norm rms_norm"), "input normalized_shape weight bias"),
    (names("group_norm"), "input num_groups weight bias"),
    (CLASS_LOSSES | PAIR_LOSSES, "input target weight"),
    (names("ctc_loss"), "log_probs targets input_lengths target_lengths"),
    (RECURRENT, "input hx weights"),
    (CELLS, "input hx weight_ih weight_hh bias_ih bias_hh"),
    (names(ATTENTION), "query key value attn_mask"),
    (
        names(MULTI_HEAD),
        "query key value embed_dim num_heads in_proj_weight in_proj_bias bias_k bias_v add_zero_attn"
        " dropout_p out_proj_weight out_proj_bias",
    ),
]
_SIGNATURES = {function: tuple(text.split()) for family, text in _PARAMETERS for function in family}
_ATEN_SIGNATURES = {
    "embedding": ("weight", "input"),
    "batch_norm": ("input", "weight", "bias", "running_mean", "running_var"),
    "instance_norm": ("input", "weight", "bias", "running_mean", "running_var"),
}


def function_of(node: Node) -> str:
    """The op's name, the same whether it was traced or exported."""
    return _ALIASES.get(node.function, node.function)


def parameters_of(node: Node) -> tuple[str, ...]:
    """The names of the call's leading positional arguments."""
    function = function_of(node)
    if function in _ATEN_SIGNATURES and node.target.startswith(("aten.", f"torch.{function}")):
        return _ATEN_SIGNATURES[function]
    if node.function == "native_group_norm":
        return ("input", "weight", "bias", "batch", "channels", "area", "num_groups")
    if "input_size" in node.facts.get("layer_settings", ()):
        return ("input", "hx")
    if function == "where" and node.op == "call_method":
        return ("input", "condition", "other")
    return _SIGNATURES.get(function, ("input",))
