"""All that fxdebug knows of torch's ops by name: their spellings, their families and their parameters.

An op goes by its bare name, such as "add" for `x + y`, `torch.add`, `x.add_` and `aten.add.Tensor`.
"""

from fxdebug.schema.data import Node


def words(text: str) -> frozenset[str]:
    """A set of names, written as text."""
    return frozenset(text.split())


def _in_each_rank(*stems: str) -> frozenset[str]:
    return frozenset(f"{stem}{rank}d" for stem in stems for rank in (1, 2, 3))


# Spellings

_CONVERSIONS = words("bool int float complex index")
_OPERATORS = words("add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift")
_COMMUTING = words("add mul and or xor")
_SYNONYMS = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "concat": "cat",
    "concatenate": "cat",
    "row_stack": "vstack",
    "clip": "clamp",
    "arccos": "acos",
    "arcsin": "asin",
    "arctanh": "atanh",
    "arccosh": "acosh",
}
# What an exported graph calls the same ops.
_ALIASES = {
    "to_copy": "to",
    "unsafe_view": "view",
    "safe_softmax": "softmax",
    "cross_entropy_loss": "cross_entropy",
    "nll_loss_forward": "nll_loss",
    "nll_loss2d_forward": "nll_loss",
    "nll_loss_nd": "nll_loss",
    "native_layer_norm": "layer_norm",
    "fused_rms_norm": "rms_norm",
    "native_group_norm": "group_norm",
    "native_batch_norm": "batch_norm",
    "native_batch_norm_legit": "batch_norm",
    "native_batch_norm_legit_functional": "batch_norm",
    "native_batch_norm_legit_no_training": "batch_norm",
    **{f"{pool}_with_indices": pool for pool in _in_each_rank("max_pool", "adaptive_max_pool")},
    "cholesky_ex": "cholesky",
}


def bare_name(spelled: str) -> tuple[str, bool]:
    """The bare name behind a function's `__name__`, and whether that spelling works in place."""
    name = spelled.strip("_")
    if spelled.startswith("__") and spelled.endswith("__"):
        inplace = name == "setitem" or (name[:1] == "i" and name[1:] in _OPERATORS)
        if name in _CONVERSIONS:
            name += "_of"  # float(x) reads a value, x.float() makes a tensor
        elif name[1:] in (_OPERATORS if inplace else _COMMUTING):
            name = name[1:]
    else:
        inplace = spelled.endswith("_")
        for prefix in ("linalg_", "special_", "fft_"):
            name = name.removeprefix(prefix)
    return _SYNONYMS.get(name, name), inplace


def canonical_name(node: Node) -> str:
    """The op's name, the same whether it was traced or exported."""
    return _ALIASES.get(node.function, node.function)


# Families by what the op computes

CONVOLUTIONS = _in_each_rank("conv", "conv_transpose") | {"convolution"}
POOLS = _in_each_rank("max_pool", "avg_pool", "lp_pool")
ADAPTIVE_POOLS = _in_each_rank("adaptive_max_pool", "adaptive_avg_pool")
MATMULS = words("matmul rmatmul mm bmm mv dot addmm baddbmm")
RECURRENT = words("lstm gru rnn_tanh rnn_relu")
CELLS = words("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
NORMS = words("batch_norm instance_norm group_norm layer_norm rms_norm")
TRANSPOSES = words("transpose swapaxes swapdims t T mT H mH adjoint permute movedim moveaxis")
RESHAPES = words("view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze")
SPLITS = words("split split_with_sizes chunk tensor_split unbind hsplit vsplit dsplit")
JOINS = words("cat hstack vstack dstack column_stack")
COPIES = words("contiguous clone detach data alias requires_grad probe rewritten")
SLICES = words("getitem slice select narrow index index_select masked_select gather")
REDUCTIONS = words("""
    sum nansum mean nanmean prod std var std_mean var_mean amax amin max min argmax argmin median logsumexp
    norm vector_norm any all count_nonzero
""")
# These take only a dtype and a device from their tensor operand, if they have one.
FACTORIES = words("""
    zeros ones empty full rand randn randint arange linspace eye tensor as_tensor new_zeros new_ones new_empty
    new_full new_tensor
""")
RANDOM_DRAWS = words("rand randn randint randperm normal multinomial bernoulli rand_like randn_like randint_like")
BROADCASTING = words("""
    add sub rsub mul div rdiv pow rpow floor_divide remainder fmod maximum minimum max min atan2 hypot xlogy
    logaddexp lerp addcmul addcdiv where masked_fill clamp eq ne lt le gt ge and or xor logical_and logical_or
    logical_xor bitwise_and bitwise_or bitwise_xor isclose cosine_similarity pairwise_distance
    broadcast_tensors
""")
COMPARISONS = words("eq ne lt le gt ge")
ACTIVATIONS = words("""
    relu relu6 leaky_relu gelu silu elu selu mish tanh sigmoid softplus hardtanh dropout exp log sqrt rsqrt
    abs neg square sin cos
""")
CLASS_LOSSES = words("cross_entropy nll_loss")
BINARY_LOSSES = words("binary_cross_entropy binary_cross_entropy_with_logits")
PAIR_LOSSES = BINARY_LOSSES | words("mse_loss l1_loss smooth_l1_loss huber_loss kl_div poisson_nll_loss")
MARGIN_LOSSES = words("hinge_embedding_loss soft_margin_loss multilabel_soft_margin_loss multilabel_margin_loss")
RANKING_LOSSES = words("margin_ranking_loss cosine_embedding_loss")
TRIPLET_LOSSES = words("triplet_margin_loss triplet_margin_with_distance_loss")
LOSSES = CLASS_LOSSES | PAIR_LOSSES | MARGIN_LOSSES | RANKING_LOSSES | TRIPLET_LOSSES
MULTI_HEAD = "multi_head_attention_forward"
ATTENTION = "scaled_dot_product_attention"
WITH_WEIGHTS = CONVOLUTIONS | MATMULS | NORMS | RECURRENT | {"linear", "embedding", MULTI_HEAD}

INVERSIONS = words("cholesky inv inverse solve")
SUBSCRIPTS = words("getitem setitem")
WRITE_SLICES = words("index_add index_copy index_reduce")
INDEX_ALONG_A_DIM = WRITE_SLICES | words("gather index_select scatter scatter_add scatter_reduce")
# Every op that a bad index can make fail.
INDEXING = (
    SUBSCRIPTS
    | INDEX_ALONG_A_DIM
    | CLASS_LOSSES
    | words("embedding embedding_bag index index_put index_fill take take_along_dim one_hot")
)
# On a GPU these check their operands' values with a device-side assert, as the indexing ops do their indices.
ASSERT_ON_VALUES = _in_each_rank("max_unpool", "fractional_max_pool") | words("""
    binary_cross_entropy multinomial bernoulli poisson assert_async functional_assert_async masked_scatter put
    repeat_interleave segment_reduce quantile nanquantile grouped_mm scaled_grouped_mm scaled_grouped_mm_v2
    multi_margin_loss multilabel_margin_loss multilabel_margin_loss_forward ctc_loss linear_cross_entropy
    cross_entropy_loss nll_loss_nd nll_loss_forward nll_loss2d nll_loss2d_forward embedding_renorm
    embedding_bag_forward_only unsafe_index unsafe_index_put index_put_impl sparse_coo_tensor sparse_csr_tensor
    sparse_csc_tensor sparse_bsr_tensor sparse_bsc_tensor sparse_compressed_tensor to_dense
""")
# The higher-order ops that compute nothing themselves. Each result is their subgraph's, or a stack of those.
PASS_RESULTS_ON = words("""
    cond while_loop while_loop_stack_output scan associative_scan map_impl invoke_subgraph hints_wrapper
""")
ITERATIONS_BETWEEN = "iterations_between"  # stands for those of a loop that were not recorded
# With `non_blocking` these return before the data has reached the host.
TRANSFERS = words("to type to_copy copy foreach_copy")

# Three kinds of cast: any change of dtype or device; those that can overflow; and those that models
# sprinkle about to be safe, which the picture leaves out where they change nothing.
CASTS = words("to type type_as float double half bfloat16 long int short byte char bool cpu cuda")
NARROWING_CASTS = words("to to_copy type type_as half bfloat16 float")
ROUTINE_CASTS = words("to type type_as float long to_copy")
# The picture leaves these out too, unless the user named their result.
PLUMBING = words("getitem getattr contiguous alias size dim numel sym_size")

# Families by what the recorder has to do about the op. `Role`, in capture/specs.py, explains the first seven.

TOUCH_NO_VALUES = words("""
    is_floating_point is_complex is_contiguous is_inference is_pinned is_shared is_signed is_conj is_neg
    is_coalesced is_set_to element_size get_device untyped_storage storage storage_type
    storage_offset register_hook register_post_accumulate_grad_hook retain_grad record_stream hash dir
    result_type promote_types can_cast has_names dense_dim sparse_dim dim_order set_grad_enabled
    is_view is_zerotensor reduce_ex setstate device parse_to record_function_enter_new record_function_exit
""")
READ_A_SIZE = words("shape size dim ndim ndimension numel nelement len stride is_same_size sym_size nbytes nnz")
READ_VALUES = words("""
    item tolist numpy bool_of int_of float_of complex_of index_of array dlpack contains equal allclose
    is_nonzero format repr backward local_scalar_dense
""")
TO_NUMPY = words("numpy array")
MAY_RETURN_A_VIEW = words("""
    view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze transpose t T mT H mH permute
    movedim moveaxis swapaxes swapdims adjoint expand expand_as broadcast_to narrow select slice getitem
    diagonal unfold as_strided split split_with_sizes tensor_split chunk unbind hsplit vsplit dsplit
    detach data alias contiguous to type type_as float double half bfloat16 cpu cuda real imag conj
    view_as_real view_as_complex atleast_1d atleast_2d atleast_3d unsafe_view requires_grad as_tensor
    share_memory
""")
STAY_FINITE = words("""
    relu relu6 gelu silu tanh sigmoid softmax sin cos abs neg sign floor ceil clone cat stack repeat
    repeat_interleave tile roll flip tril triu gather index_select masked_select max_pool1d max_pool2d
    max_pool3d amax amin zeros ones zeros_like ones_like new_zeros new_ones rand randn rand_like randn_like
""")
STORES = words("setitem copy")
UNINITIALISED = words("empty empty_like new_empty empty_strided new_empty_strided")
# What a raw kernel is handed for its results.
BLANKS = UNINITIALISED | words("zeros zeros_like new_zeros full full_like new_full")
# The commonest ops whose result is always new memory, which allows a cheaper screen.
ALLOCATING = words("""
    linear matmul mm bmm addmm baddbmm conv1d conv2d conv3d add sub rsub mul div pow exp log sqrt rsqrt sum mean
    layer_norm group_norm batch_norm rms_norm embedding scaled_dot_product_attention log_softmax leaky_relu
""")
TENSOR_PROPERTIES = words("T mT H mH data real imag")
OVERWRITING = words("copy fill zero normal uniform bernoulli random exponential set_data")
# The sizes of these ops' results depend on their operands' values.
SIZED_BY_VALUES = words("""
    nonzero argwhere masked_select unique unique_consecutive bincount one_hot to_sparse repeat_interleave
    tensor_split pack_padded_sequence pad_packed_sequence coalesce arange nested_tensor_from_mask
""")
# To these a whole number in a tensor is only a number. To others it may be a size: zeros(n), topk(k).
TAKE_NO_SIZE = words("add sub mul div eq ne lt le gt ge to float")

# Families by what the op does to NaN and inf

UNARY_MATH = words("""
    log log2 log10 log1p logit sqrt rsqrt reciprocal exp exp2 expm1 square acos asin atanh acosh sin cos tan
    sinh cosh erfinv lgamma digamma
""")
SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "floor_divide": "//", "remainder": "%"}
REFLECTED = words("rsub rdiv rpow")
BINARY_MATH = frozenset(SIGNS) | REFLECTED | words("xlogy fmod")
# In place these would lose the operand that explains their NaN, and they are rare enough to copy it.
HAVE_A_DOMAIN = words("div log log2 log10 log1p sqrt rsqrt pow exp acos asin")
DROPOUTS = _in_each_rank("dropout") | words("dropout alpha_dropout")
# These can leave some of an operand's elements out of their result.
DROP_ELEMENTS = SLICES | SPLITS | CLASS_LOSSES | words("where masked_fill setitem nan_to_num nansum nanmean tril triu")
SCALING = words("mul div exp pow square")
LOGARITHMS = words("log log2 log10 log1p log_softmax xlogy logit")
CHANGE_SIGNS = words("neg mul div sub rsub abs square pow")
WRITE_A_NUMBER = words("masked_fill where full full_like new_full fill index_fill pad")
FROM_PYTHON_DATA = words("tensor as_tensor asarray new_tensor")


def count_operands(name: str) -> int | None:
    """How many of an op's tensors give it their elements, if the others lend only a size or a dtype."""
    if name.endswith("_like") or name in FACTORIES - FROM_PYTHON_DATA:
        return 0
    return 1 if name in CASTS or name.endswith("_as") else None


# Parameters

_PARAMETERS: list[tuple[frozenset[str], str]] = [
    (BROADCASTING | MATMULS | words("view_as reshape_as expand_as type_as"), "input other"),
    (REDUCTIONS | SPLITS | words("softmax log_softmax squeeze unsqueeze cumsum"), "input dim"),
    (CONVOLUTIONS, "input weight bias stride padding dilation groups"),
    (_in_each_rank("conv_transpose"), "input weight bias stride padding output_padding groups dilation"),
    (words("convolution"), "input weight bias stride padding dilation transposed output_padding groups"),
    (POOLS, "input kernel_size stride padding"),
    (_in_each_rank("lp_pool"), "input norm_type kernel_size stride"),
    (words("linear prelu"), "input weight bias"),
    (words("bilinear"), "input1 input2 weight bias"),
    (words("addmm baddbmm"), "bias input other"),
    (words("rmatmul"), "other input"),
    (words("einsum"), "equation operands"),
    (words("grad"), "outputs inputs grad_outputs"),
    (words("weight_norm weight_norm_interface"), "direction magnitude dim"),
    (JOINS | {"stack"}, "tensors dim"),
    (words("split split_with_sizes chunk tensor_split"), "input sections dim"),
    (words("unflatten"), "input dim sizes"),
    (words("arange"), "start end step"),
    (words("norm vector_norm"), "input p dim"),
    (words("topk kthvalue"), "input k dim"),
    (words("narrow narrow_copy"), "input dim start length"),
    (words("where"), "condition input other"),
    (words("masked_fill masked_select masked_scatter"), "input mask value"),
    (words("getitem setitem index index_put"), "input index value"),
    (words("copy"), "input value"),
    (words("select index_select gather scatter scatter_add scatter_reduce"), "input dim index src"),
    (WRITE_SLICES, "input dim index source"),
    (words("index_fill"), "input dim index value"),
    (words("take take_along_dim"), "input index dim"),
    (words("embedding embedding_bag"), "input weight"),
    (words("one_hot"), "input num_classes"),
    (words("batch_norm instance_norm"), "input running_mean running_var weight bias training"),
    (words("layer_norm rms_norm"), "input normalized_shape weight bias"),
    (words("group_norm"), "input num_groups weight bias"),
    (CLASS_LOSSES | PAIR_LOSSES, "input target weight"),
    (MARGIN_LOSSES, "input target"),
    (words("multi_margin_loss"), "input target p margin weight"),
    (RANKING_LOSSES, "input1 input2 target"),
    (TRIPLET_LOSSES, "anchor positive negative"),
    (words("gaussian_nll_loss"), "input target var"),
    (words("ctc_loss"), "log_probs targets input_lengths target_lengths"),
    (RECURRENT, "input hx weights"),
    (CELLS, "input hx weight_ih weight_hh bias_ih bias_hh"),
    (words(ATTENTION), "query key value attn_mask"),
    (
        words(MULTI_HEAD),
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


def parameters_of(node: Node) -> tuple[str, ...]:
    """The names of the call's leading positional arguments."""
    function = canonical_name(node)
    if function in _ATEN_SIGNATURES and node.target.startswith(("aten.", f"torch.{function}")):
        return _ATEN_SIGNATURES[function]
    if node.function == "native_group_norm":
        return ("input", "weight", "bias", "batch", "channels", "area", "num_groups")
    if "input_size" in node.facts.get("layer_settings", ()):
        return ("input", "hx")
    if function == "where" and node.op == "call_method":
        return ("input", "condition", "other")
    return _SIGNATURES.get(function, ("input",))
