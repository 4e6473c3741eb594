"""What the analyses know of JAX's primitives, by their names.

An analysis assumes nothing of a primitive that is not listed here.
"""

# Each result equals the operand in its place, to rounding.
COPIES = {
    *("convert_element_type", "copy", "device_put", "name", "optimization_barrier", "stage"),
    *("reduce_precision", "sharding_constraint", "reshard", "layout_constraint", "pvary"),
    "layer_tag",
}
RESHAPES = {"reshape", "squeeze", "expand_dims"}
LAYOUT = COPIES | RESHAPES | {"transpose", "broadcast_in_dim"}
SLICES = {"slice", "split", "unstack", "rev", "dynamic_slice", "concatenate", "stack", "tile"}

SUMS = {"add", "add_any", "sub"}
AFFINE = SUMS | {"mul", "div", "neg"}  # if only one operand of a product varies
PRODUCTS = {"dot_general", "conv_general_dilated", "ragged_dot_general"}
COMPLEX_PARTS = {"real", "imag", "conj"}
DEVICE_SUMS = {"psum", "psum_invariant"}

# Linear in all their floating-point operands together.
LINEAR = LAYOUT | SLICES | SUMS | COMPLEX_PARTS | DEVICE_SUMS
LINEAR |= {"neg", "select_n", "complex", "pad", "cumsum", "reduce_sum", "reduce_window_sum"}
# So are these, but where their elements go depends on an index, or on the device.
INDEXED = {"gather", "scatter-add", "dynamic_update_slice", "all_gather", "all_gather_invariant"}

NO_DERIVATIVE = {"stop_gradient", "sign", "floor", "ceil", "round"}
