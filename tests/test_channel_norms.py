"""Batch, instance and group norms under each transform, against their definition in float64."""

import numpy as np
import pytest

import weir.core as mx
import weir.nn as nn

SHAPE = (3, 4, 5, 6)
# A layer, a shape that sets its groups apart, and the axes of a group in that shape.
NORMS = {
    "batch": (lambda: nn.BatchNorm(6, track_running_stats=False), (60, 6), (0,)),
    "instance": (lambda: nn.InstanceNorm(6, affine=True), (3, 20, 6), (1,)),
    "adjacent": (lambda: nn.GroupNorm(2, 6, pytorch_compatible=True), (3, 20, 2, 3), (1, 3)),
    "interleaved": (lambda: nn.GroupNorm(2, 6), (3, 20, 3, 2), (1, 2)),
}
each_norm = pytest.mark.parametrize("name", NORMS)


def layer_of(name):
    layer = NORMS[name][0]()
    return lambda x, weight, bias: layer.update({"weight": weight, "bias": bias})(x)


def definition_of(name):
    _, shape, axes = NORMS[name]

    def norm(x, weight, bias):
        centred = x.reshape(shape) - x.reshape(shape).mean(axes, keepdims=True)
        variance = (centred * centred).mean(axes, keepdims=True)
        return (centred / mx.sqrt(variance + 1e-5)).reshape(SHAPE) * weight + bias

    return norm


def loss_of(norm):
    return lambda *operands: mx.sin(norm(*operands)).sum()


def gradient(norm, operands, _):
    return mx.grad(loss_of(norm), (0, 1, 2))(*operands)


def tangent(norm, operands, directions):
    return mx.jvp(norm, operands, directions)[1]


def forward_over_reverse(norm, operands, directions):
    return mx.jvp(lambda *at: gradient(norm, at, None), operands, directions)[1]


def reverse_over_reverse(norm, operands, directions):
    return mx.vjp(lambda *at: gradient(norm, at, None), operands, directions)[1]


def reverse_over_forward(norm, operands, directions):
    return gradient(lambda *at: tangent(norm, at, directions)[0], operands, None)


def gradients_of_examples(norm, operands, directions):
    images = mx.stack([operands[0], directions[0]])
    return mx.vmap(lambda x: gradient(norm, [x, *operands[1:]], None))(images)


def gradient_of_an_ensemble(norm, operands, directions):
    weights = mx.stack([operands[1], directions[1]])
    return gradient(mx.vmap(norm, (None, 0, None)), [operands[0], weights, operands[2]], None)


def compiled_gradient(norm, operands, _):
    return mx.compile(lambda *at: gradient(norm, at, None))(*operands)


@each_norm
@pytest.mark.parametrize(
    "transform",
    [
        gradient,
        tangent,
        forward_over_reverse,
        reverse_over_reverse,
        reverse_over_forward,
        gradients_of_examples,
        gradient_of_an_ensemble,
        compiled_gradient,
    ],
)
def test_transforms_match_the_definition(device, rng, name, transform):
    numbers = [rng.normal(1, 2, shape).astype(np.float32) for shape in [SHAPE, 6, 6] * 2]
    arrays = [mx.array(each) for each in numbers]
    results = transform(layer_of(name), arrays[:3], arrays[3:])
    with mx.stream(mx.cpu):
        arrays = [mx.array(each, mx.float64) for each in numbers]
        expected = transform(definition_of(name), arrays[:3], arrays[3:])
    for got, want in zip(results, map(np.array, expected), strict=True):
        np.testing.assert_allclose(np.array(got), want, atol=1e-5 * abs(want).max())


@pytest.mark.parametrize("name", ["instance", "adjacent", "interleaved"])
def test_an_unused_example_of_nans_has_a_gradient_of_zero(device, rng, name):
    x = mx.array(rng.normal(size=SHAPE), mx.float32)
    x[0] = mx.nan
    norm = layer_of(name)
    slopes = gradient(lambda *at: norm(*at)[1:], [x, mx.ones(6), mx.zeros(6)], None)
    assert not slopes[0][0].any() and all(mx.isfinite(slope).all() for slope in slopes)


@each_norm
def test_a_weight_of_another_length_is_refused(name):
    with pytest.raises(ValueError, match=r"\(5,\) cannot be broadcast"):
        layer_of(name)(mx.ones(SHAPE), mx.ones(5), mx.ones(6))


@each_norm
def test_a_weight_without_a_bias_is_refused_and_not_ignored(name):
    layer = NORMS[name][0]()
    layer.bias = None
    with pytest.raises(TypeError, match="a weight and a bias"):
        layer(mx.ones(SHAPE))
