"""The program grows no faster than the model's depth. The benchmarks time it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kfac_tags as kt
from kfac_tags.kernels import reductions
from tests.reference import normal, regression

BLOCKS = {
    "mean": lambda h, y: (h + y) / 2**0.5,
    "rectified": lambda h, y: jax.nn.relu(h + y),
}


def network(join, depth):
    def model(params, h):
        for w in params:
            h = join(h, jnp.tanh(h) @ w)
        return h

    return regression(model), [normal(4, 4, seed=i) for i in range(depth)], normal(8, 4)


@pytest.mark.cpu_compiler
@pytest.mark.parametrize("join", BLOCKS)
def test_no_kernel_repeats_the_residual_stream(join):
    def most_operands(depth):
        loss, params, x = network(BLOCKS[join], depth)
        estimator = kt.Estimator(loss)
        state, key = estimator.init(params, x), jax.random.key(0)
        text = jax.jit(estimator.update).lower(state, params, x, key=key).compile().as_text()
        kernels = re.findall(r"^%?fused_computation\S* \((.*)\) ->", text, re.MULTILINE)
        return max(operands.count("f32[8,4]") for operands in kernels)

    assert 0 < most_operands(12) <= most_operands(3)


def test_a_layer_adds_no_constant():
    """JAX's lowering takes time in proportion to the constants times the equations."""

    def constants(depth):
        loss, params, x = network(jnp.add, depth)
        opt = kt.Optimizer(loss)
        state = jax.eval_shape(lambda: opt.init(params, x, key=jax.random.key(0)))
        return jax.jit(opt.step).lower(params, state, x).as_text().count("dense<[")

    assert 0 < constants(6) <= constants(2)


@pytest.mark.cpu_compiler
def test_no_concatenation_grows_with_the_layers():
    vectors = [np.full(i % 3, i, np.float32) for i in range(1100)]
    traced = jax.jit(reductions.joined).trace(vectors)
    text = traced.lower().compile().as_text()
    assert max(line.count("%") for line in re.findall(r" concatenate\(.*?\)", text)) <= 32
    np.testing.assert_array_equal(jax.jit(reductions.joined)(vectors), np.concatenate(vectors))
