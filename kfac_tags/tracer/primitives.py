"""What the analyses know of JAX's primitives, by their whole names.

An analysis assumes nothing of a primitive that is not listed here. `definitions.py` teaches it
further ones, in terms of these.
"""

from collections.abc import Container, Sequence

from kfac_tags.tracer.graph import CUSTOM_CALLS, TRANSPARENT, Node, Var


def _names(text: str) -> set[str]:
    return set(text.split())


# Each result equals the operand in its place, to rounding.
COPIES = _names(
    """convert_element_type copy device_put layer_tag layout_constraint name optimization_barrier
    pvary reduce_precision reshard sharding_constraint stage"""
)
RESHAPES = {"reshape", "squeeze", "expand_dims"}
LAYOUT = COPIES | RESHAPES | {"transpose", "broadcast_in_dim"}
SLICES = {"slice", "split", "unstack", "rev", "dynamic_slice", "concatenate", "stack"}

SUMS = {"add", "add_any", "sub"}
AFFINE = SUMS | {"mul", "div", "neg"}  # if only one operand of a product varies
PRODUCTS = {"dot_general", "conv_general_dilated", "ragged_dot_general"}
COMPLEX_PARTS = {"real", "imag", "conj"}
NO_DERIVATIVE = {"stop_gradient", "sign", "floor", "ceil", "round"}

# These combine several arrays element by element, so a parameter may be broadcast in them.
ELEMENTWISE = SUMS | {"mul", "div", "max", "min", "pow", "select_n", "clamp"}
# Each element of the result depends only on the operands' elements in the same place.
POINTWISE = ELEMENTWISE | COPIES | COMPLEX_PARTS | NO_DERIVATIVE
POINTWISE |= _names(
    """abs acos acosh and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt complex cos cosh
    digamma eq erf erf_inv erfc exp exp2 expm1 fma ge gt igamma igammac integer_pow is_finite le
    lgamma log log1p log2 logistic loss_tag lt ne neg nextafter not one_minus_square or polygamma
    rem rsqrt shift_left shift_right_arithmetic shift_right_logical sin sinh sqrt square tan tanh
    xor"""
)

REDUCTIONS = {f"reduce_{op}" for op in ("sum", "max", "min", "prod", "and", "or")}
CUMULATIVE = {"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"}
WINDOWS = {"reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min"}
SCATTERS = {"scatter", *(f"scatter-{op}" for op in ("add", "sub", "mul", "min", "max"))}
DECOMPOSITIONS = {"lu", "cholesky", "triangular_solve", "eigh", "qr", "svd"}

DEVICE_SUMS = {"psum", "psum_invariant"}
DEVICE_GATHERS = {"all_gather", "all_gather_invariant", "all_gather_reduced"}
COLLECTIVES = DEVICE_SUMS | DEVICE_GATHERS
COLLECTIVES |= _names(
    "all_to_all axis_index pmax pmax_scatter pmin pmin_scatter ppermute reduce_scatter"
)
CALLBACKS = {"pure_callback", "io_callback", "debug_callback", "debug_print"}

# Linear in all their floating-point operands together.
LINEAR = LAYOUT | SLICES | SUMS | COMPLEX_PARTS | DEVICE_SUMS
LINEAR |= {"neg", "select_n", "complex", "pad", "cumsum", "reduce_sum", "reduce_window_sum"}
# So are these, but where their elements go depends on an index, or on the device.
INDEXED = DEVICE_GATHERS | {"gather", "scatter-add", "dynamic_update_slice"}

# JAX's own operations on arrays, as opposed to calls of a kernel that it cannot look into.
ORDINARY = LINEAR | INDEXED | POINTWISE | PRODUCTS | REDUCTIONS | CUMULATIVE | WINDOWS | SCATTERS
ORDINARY |= DECOMPOSITIONS | TRANSPARENT | {"sort", "top_k", "fft"}
# The bodies of these show all that they compute.
WITH_BODIES = TRANSPARENT | CUSTOM_CALLS | {"while"}


def is_linear(node: Node, moving: Container[Var]) -> bool:
    """Whether `node` is affine in those of its operands that are `moving`."""
    varying = [var in moving for var in node.inputs]
    if node.name in PRODUCTS or node.name == "mul":
        return sum(varying) == 1
    if node.name == "div":
        return not varying[1]
    return node.name in LINEAR or node.name in INDEXED or node.name == "loss_tag"


def mixed_axes(node: Node) -> Sequence[int] | None:
    """The axes along which `node` moves or combines elements, if it leaves each axis in its place.

    It is None for a node that rearranges the axes, or that is not known.
    """
    name, params, rank = node.name, node.params, len(node.inputs[0].shape)
    if name in POINTWISE:
        return ()
    if name in CUMULATIVE or name in ("sort", "top_k", "split", "concatenate"):
        return [params.get("axis", params.get("dimension", rank - 1))]
    if name in WINDOWS:
        return [i for i, n in enumerate(params["window_dimensions"]) if n > 1]
    if name in DECOMPOSITIONS:
        return [rank - 2, rank - 1]
    if name == "rev":
        return params["dimensions"]
    if name == "pad":
        return [i for i, sides in enumerate(params["padding_config"]) if any(sides)]
    if name == "fft":
        return range(rank - len(params["fft_lengths"]), rank)
    if name in ("slice", "dynamic_slice", "dynamic_update_slice"):
        part = node.inputs[1] if name == "dynamic_update_slice" else node.outputs[0]
        return [i for i, n in enumerate(node.inputs[0].shape) if n != part.shape[i]]
    return None
