"""One jaxpr interpreter with taps, and the products built on it."""

from kfac_tags.tags.primitives import LayerTag, LossTag
from kfac_tags.tracer.products import (
    construct_compute_losses_inputs,
    extract_tags,
    trace_estimator_vjp,
    trace_losses_matrix_vector_hvp,
    trace_losses_matrix_vector_jvp,
    trace_losses_matrix_vector_vjp,
)

__all__ = [
    "LayerTag",
    "LossTag",
    "construct_compute_losses_inputs",
    "extract_tags",
    "trace_estimator_vjp",
    "trace_losses_matrix_vector_hvp",
    "trace_losses_matrix_vector_jvp",
    "trace_losses_matrix_vector_vjp",
]
