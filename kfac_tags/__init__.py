"""K-FAC and other curvature for any JAX model, unchanged."""

from kfac_tags import tracer
from kfac_tags._base.errors import ConvergenceWarning, FallbackError, FallbackWarning, NoLossError
from kfac_tags.curvature.bayes.laplace import laplace
from kfac_tags.curvature.bayes.posterior import Posterior
from kfac_tags.curvature.estimator import Estimator
from kfac_tags.curvature.exact import empirical_fisher, ggn, hessian
from kfac_tags.curvature.fitting import ekfac, kfac
from kfac_tags.curvature.influence import Influence, influence
from kfac_tags.curvature.operators import Operator
from kfac_tags.graph_matcher.auto_tags import auto_register_tags
from kfac_tags.optim.adoption import adopt
from kfac_tags.optim.orthogonal.dimensions import muon_dimension_numbers
from kfac_tags.optim.step import OptimizerState, Stats
from kfac_tags.optim.transform import scale_by_kfac
from kfac_tags.optimizer import Optimizer
from kfac_tags.report import Report, explain
from kfac_tags.report.faults import find_non_finite
from kfac_tags.tags.kinds import LayerKind
from kfac_tags.tags.layers import (
    register_conv2d,
    register_dense,
    register_generic,
    register_layer,
    register_scale_and_shift,
)
from kfac_tags.tags.losses import (
    convex_loss,
    log_density,
    normal_nll,
    register_normal_predictive_distribution,
    register_sigmoid_cross_entropy_loss,
    register_softmax_cross_entropy_loss,
    register_squared_error_loss,
    sigmoid_cross_entropy,
    softmax_cross_entropy,
    squared_error,
)
from kfac_tags.tracer import (
    LayerTag,
    LossTag,
    construct_compute_losses_inputs,
    extract_tags,
    trace_estimator_vjp,
    trace_losses_matrix_vector_hvp,
    trace_losses_matrix_vector_jvp,
    trace_losses_matrix_vector_vjp,
)
from kfac_tags.tracer.definitions import register_primitive
from kfac_tags.transformation import orthogonal

__version__ = "0.2.0"

__all__ = [
    "ConvergenceWarning",
    "Estimator",
    "FallbackError",
    "FallbackWarning",
    "Influence",
    "LayerKind",
    "LayerTag",
    "LossTag",
    "NoLossError",
    "Operator",
    "Optimizer",
    "OptimizerState",
    "Posterior",
    "Report",
    "Stats",
    "adopt",
    "auto_register_tags",
    "construct_compute_losses_inputs",
    "convex_loss",
    "ekfac",
    "empirical_fisher",
    "explain",
    "extract_tags",
    "find_non_finite",
    "ggn",
    "hessian",
    "influence",
    "kfac",
    "laplace",
    "log_density",
    "muon_dimension_numbers",
    "normal_nll",
    "orthogonal",
    "register_conv2d",
    "register_dense",
    "register_generic",
    "register_layer",
    "register_normal_predictive_distribution",
    "register_primitive",
    "register_scale_and_shift",
    "register_sigmoid_cross_entropy_loss",
    "register_softmax_cross_entropy_loss",
    "register_squared_error_loss",
    "scale_by_kfac",
    "sigmoid_cross_entropy",
    "softmax_cross_entropy",
    "squared_error",
    "trace_estimator_vjp",
    "trace_losses_matrix_vector_hvp",
    "trace_losses_matrix_vector_jvp",
    "trace_losses_matrix_vector_vjp",
    "tracer",
]
