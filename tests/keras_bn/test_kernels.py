"""Every kernel against float64. The shapes and ways of tracing below reach each of them."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_bn import BatchNorm
from tests.keras_bn.gradients import pull_back, reference, training_pass, with_gradients
from tests.support import numpy, python, tensorflow_only

torch_only = pytest.mark.skipif(keras.config.backend() != "torch", reason="needs PyTorch")


def eager(step, shape):
    return step


def traced(free_axes, **options):
    def wrap(step, shape):
        import tensorflow as tf

        spec = tf.TensorSpec([None if i in free_axes else n for i, n in enumerate(shape)])
        return tf.function(step, input_signature=[spec, spec], autograph=False, **options)

    return wrap


def on_tensorflow(shape, axis, free_axes, **options):
    return pytest.param(shape, axis, traced(free_axes, **options), marks=tensorflow_only)


KERNELS = [
    *[((512, 8), -1, eager), ((9000, 8), -1, eager), ((8, 8, 12, 12), 1, eager)],
    *[((32, 28, 28, 16), -1, eager), ((200_000, 2), -1, eager), ((4, 2, 256, 256), 1, eager)],
    ((40_009, 8), -1, eager),  # A prime number of rows, which no block divides.
    ((60, 5000, 1), -1, eager),
    on_tensorflow((32, 64, 64, 8), -1, []),
    on_tensorflow((32, 8, 64, 64), 1, []),
    on_tensorflow((16, 24, 24, 16), -1, []),
    on_tensorflow((15, 23, 23, 16), -1, []),
    on_tensorflow((30, 28, 28, 16), -1, [0]),
    on_tensorflow((3000, 5, 4), -1, [0, 1]),
    on_tensorflow((1, 100, 100, 16), -1, [0]),
    on_tensorflow((32, 28, 28, 16), -1, [], jit_compile=True),
]
DISTRIBUTIONS = {
    "relu": lambda rng, shape: np.maximum(rng.normal(size=shape), 0),
    "two values": lambda rng, shape: np.where(rng.random(shape) < 0.87, 0.7, 0.1),
    "mean 2.9": lambda rng, shape: rng.normal(2.9, 1, shape),
    "mean 30": lambda rng, shape: rng.normal(30, 1, shape),
    "mean 1e4": lambda rng, shape: rng.normal(1e4, 1, shape),
}


def built(shape, axis, kind=BatchNorm):
    layer = kind(axis=axis)
    layer.build(shape)
    layer.gamma.assign(np.linspace(-1.5, 2, shape[axis]))
    layer.beta.assign(np.linspace(1, -1, shape[axis]))
    return layer


def bound(x):
    return 1e-5 * (1 + abs(x.mean(dtype="float64")) / x.std(dtype="float64"))


@pytest.mark.parametrize(
    ("shape", "axis", "wrap"),
    [
        *[((8, 5), -1, eager), ((4, 5, 5), 1, eager), ((3, 4, 4, 4), 2, eager)],
        *[((2, 3, 3, 3, 3), -1, eager), ((5, 5), 0, eager), ((50021, 3), -1, eager)],
        *[((3, 50_000), 0, eager), ((1031, 8), -1, eager), ((90, 4000), -1, eager), *KERNELS],
    ],
)
def test_outputs_and_gradients_match_float64(shape, axis, wrap, rng):
    x, dy = rng.normal(1, 2, (2, *shape)).astype("float32")
    layer = built(shape, axis)
    wanted = reference(x, numpy(layer.gamma), numpy(layer.beta), axis, dy)
    for got, exact in zip(with_gradients(layer, x, dy, wrap), wanted, strict=True):
        np.testing.assert_allclose(numpy(got), exact, atol=2e-5 * np.abs(exact).max())


@pytest.mark.thorough
@pytest.mark.parametrize(("shape", "axis", "wrap"), KERNELS)
def test_gradients_at_a_large_mean(shape, axis, wrap, rng):
    x, dy = rng.normal([[1000], [0.1]], 1, (2, np.prod(shape))).astype("float32").reshape(2, *shape)
    layer = built(shape, axis)
    wanted = reference(x, numpy(layer.gamma), numpy(layer.beta), axis, dy)
    for got, exact in zip(with_gradients(layer, x, dy, wrap), wanted, strict=True):
        np.testing.assert_allclose(numpy(got), exact, atol=bound(x) * np.abs(exact).max())


@pytest.mark.parametrize(("shape", "axis"), [((8, 5), -1), ((4, 5, 5), 1), ((8, 32, 32, 16), -1)])
def test_outputs_and_gradients_match_keras(shape, axis, rng):
    x, dy = rng.normal(1, 2, (2, *shape)).astype("float32")
    ours, stock = (
        with_gradients(built(shape, axis, kind), x, dy)
        for kind in (BatchNorm, layers.BatchNormalization)
    )
    for got, wanted in zip(map(numpy, ours), map(numpy, stock), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-3 * np.abs(wanted).max())


@pytest.mark.parametrize(("shape", "axis", "wrap"), KERNELS)
def test_error_bound_warm_up_and_bad_batches_on_every_kernel(shape, axis, wrap, rng):
    layer = BatchNorm(axis=axis)
    layer.build(shape)
    step = wrap(lambda x, dy: layer(x, training=True), shape)
    mean = 0
    for t, (name, draw) in enumerate(DISTRIBUTIONS.items()):
        x = draw(rng, shape).astype("float32")
        assert np.abs(numpy(step(x, x)) - reference(x, axis=axis)).max() < bound(x), name
        rows = np.moveaxis(x, axis, -1).reshape(-1, shape[axis])
        mean += (rows.mean(0, dtype="float64") - mean) * 10 / (t + 10)
        x.flat[7] = np.inf
        assert np.isnan(numpy(step(x, x))).any()
        np.testing.assert_allclose(numpy(layer.moving_mean), mean, rtol=1e-5)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_error_bound_with_a_mask(distribution, rng):
    x = DISTRIBUTIONS[distribution](rng, (64, 3000, 4)).astype("float32")
    mask = rng.random(x.shape[:-1]) < 0.8
    y = BatchNorm()(x, training=True, mask=mask)
    assert np.abs(numpy(y) - reference(x, mask=mask)).max() < bound(x)


@tensorflow_only
@pytest.mark.parametrize("axis", [1, -1])
def test_error_bound_with_a_mask_under_xla(axis, rng):
    x = DISTRIBUTIONS["relu"](rng, (32, 28, 28, 16)).astype("float32")
    mask = rng.random(np.delete(x.shape, axis)) < 0.8
    layer = BatchNorm(axis=axis)
    layer.build(x.shape)
    step = traced([0], jit_compile=True)(lambda x, _: layer(x, training=True, mask=mask), x.shape)
    assert np.abs(numpy(step(x, x)) - reference(x, axis=axis, mask=mask)).max() < bound(x)


@pytest.mark.parametrize("axis", [1, 2])
def test_first_and_second_order_gradients_with_a_mask(axis, rng):
    """Against central differences of the float64 output along v."""
    x, dy, v = rng.normal(1, 2, (3, 30, 6, 9)).astype("float32")
    mask = rng.random(np.delete(x.shape, axis)) < 0.7
    layer = BatchNorm(axis=axis)
    layer.build(x.shape)
    dy_, v_ = map(ops.convert_to_tensor, (dy, v))

    def first(x):
        return pull_back(lambda x: layer(x, training=True, mask=mask), [x], dy_)[1]

    dx, second = map(numpy, pull_back(first, [ops.convert_to_tensor(x)], v_))
    h = 1e-3
    behind, here, ahead = (
        (reference(x + step * v.astype("float64"), axis=axis, mask=mask) * dy).sum()
        for step in (-h, 0, h)
    )
    assert (dx * v).sum() == pytest.approx((ahead - behind) / (2 * h), rel=1e-4)
    assert (second * v).sum() == pytest.approx((ahead - 2 * here + behind) / h**2, rel=1e-3)


@pytest.mark.parametrize(
    ("shape", "axis", "wrap"), [((5, 3), -1, eager), on_tensorflow((5, 3), -1, [0]), *KERNELS[2:]]
)
def test_second_order_gradients(shape, axis, wrap, rng):
    """The gradient of <dx, v> by x, against central differences of the float64 dx along v."""
    x, dy, v = rng.normal(0.5, 1, (3, *shape)).astype("float32")
    dy, v = dy + x, v + x**2  # Correlated, or the moments' share would vanish in a large batch.
    layer = built(shape, axis)

    def step(x, dy):
        weights = [w * 1 for w in layer.trainable_variables]
        first = lambda x: pull_back(training_pass(layer), [x, *weights], dy)[1]  # noqa: E731
        return pull_back(first, [x], ops.convert_to_tensor(v))[1]

    got = wrap(step, shape)(ops.convert_to_tensor(x), ops.convert_to_tensor(dy))
    ahead, behind = (
        reference(x + h * v.astype("float64"), numpy(layer.gamma), 0, axis, dy)[1]
        for h in (1e-6, -1e-6)
    )
    wanted = (ahead - behind) / 2e-6
    np.testing.assert_allclose(numpy(got), wanted, atol=1e-3 * np.abs(wanted).max())


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("shape", [(16, 8), (2048, 64), (40_000, 3)])
def test_gradients_in_half_precision(policy, shape, rng):
    layer = BatchNorm(dtype=policy)
    layer.build(shape)
    x, dy = (ops.cast(a, layer.compute_dtype) for a in rng.normal(size=(2, *shape)))
    x32, dy32 = (numpy(ops.cast(a, "float32")) for a in (x, dy))
    for got, exact in zip(with_gradients(layer, x, dy), reference(x32, dy=dy32), strict=True):
        got = numpy(ops.cast(got, "float32"))
        np.testing.assert_allclose(got, exact, atol=1e-2 * np.abs(exact).max())


@tensorflow_only
@pytest.mark.parametrize("jit", [False, True])
def test_one_trace_serves_every_size(jit, rng):
    layer = built((None, None, None, 16), -1)
    step = traced([0, 1, 2], jit_compile=jit)(
        lambda x, dy: with_gradients(layer, x, dy), (0, 0, 0, 16)
    )
    for shape in [(2, 3, 5, 16), (1, 1, 131, 16), (7, 31, 37, 16), (17, 31, 37, 16)]:
        x, dy = rng.normal(size=(2, *shape)).astype("float32")
        wanted = reference(x, numpy(layer.gamma), numpy(layer.beta), dy=dy)
        np.testing.assert_allclose(step(x, dy)[:2], wanted[:2], atol=1e-5)
    empty = np.zeros((0, 3, 3, 16), "float32")
    np.testing.assert_array_equal(step(empty, empty)[2:], 0)


@tensorflow_only
@pytest.mark.parametrize("axis", [1, -1])
def test_an_empty_batch_of_large_examples_has_no_gradient(axis):
    """A replica can get one at the end of an epoch."""
    empty = np.zeros((0, 60, 60, 60), "float32")
    y, dx, *of_weights = with_gradients(built(empty.shape, axis), empty, empty, traced([0]))
    assert y.shape == dx.shape == empty.shape
    np.testing.assert_array_equal(of_weights, np.zeros((2, 60)))


@tensorflow_only
@pytest.mark.parametrize("axis", [1, -1])
def test_a_large_layer_trains_in_a_loop_in_a_nested_function(axis, rng):
    import tensorflow as tf

    x, dy = rng.normal(size=(2, 16, 32, 32, 32)).astype("float32")
    layer = BatchNorm(axis=axis)
    layer.build(x.shape)

    @tf.function(input_signature=[tf.TensorSpec((None, 32, 32, 32))], autograph=False)
    def once(x):
        return tf.while_loop(
            lambda i, y: i < 1, lambda i, y: (i + 1, layer(y, training=True)), (0, x)
        )[1]

    got = pull_back(once, [tf.constant(x)], tf.constant(dy))
    np.testing.assert_allclose(got, reference(x, axis=axis, dy=dy)[:2], atol=2e-5)


@pytest.mark.parametrize(("axis", "masked"), [(1, False), (2, False), (2, True)])
def test_a_gradient_penalty_reaches_every_input(axis, masked, rng):
    options = {"mask": ops.convert_to_tensor(rng.random((4, 3)) < 0.7)} if masked else {}
    x, w = (ops.convert_to_tensor(a, "float32") for a in rng.normal(size=(2, 4, 3, 5)))
    found = []
    for kind in (BatchNorm, layers.BatchNormalization):
        layer = built(x.shape, axis, kind)

        def penalty(*inputs, run=training_pass(layer, **options)):  # noqa: B008
            _, *gradients = pull_back(lambda *args: ops.sin(run(*args)), list(inputs), w)
            return sum(ops.sum(gradient**2) for gradient in gradients)

        weights = [weight * 1 for weight in layer.trainable_variables]
        found.append(pull_back(penalty, [x, *weights], ops.ones(())))
    for got, wanted in zip(*found, strict=True):
        np.testing.assert_allclose(numpy(got), numpy(wanted), rtol=1e-3, atol=1e-3)


@tensorflow_only
@pytest.mark.parametrize("masked", [False, True])
def test_second_order_gradients_through_a_function_and_in_forward_mode(masked, rng):
    import tensorflow as tf

    x, v = (tf.constant(a, "float32") for a in rng.normal(size=(2, 7, 3)))

    free = [0] if masked else [0, 1]  # With a mask, the layer of Keras needs known channels.

    def train(layer, x):
        return layer(x, training=True, mask=x[:, 0] < tf.reduce_max(x[:, 0]) if masked else None)

    found = []
    for kind in (BatchNorm, layers.BatchNormalization):
        layer = built((None, 3), -1, kind)
        run = traced(free)(lambda x, dy, layer=layer: tf.sin(train(layer, x)), x.shape)
        second = pull_back(
            lambda x, run=run: pull_back(lambda x: run(x, v), [x], v)[1],
            [x],
            v - tf.reduce_mean(v, 0),
        )[1]
        with tf.autodiff.ForwardAccumulator(x, v) as forward:
            y = train(layer, x)
        found.append([second, forward.jvp(y)])
    np.testing.assert_allclose(*found, atol=1e-4)


@tensorflow_only
def test_only_large_fixed_shapes_are_compiled(monkeypatch):
    from keras_bn.kernels import tensorflow as kernel

    if not kernel._on_cpu_kernels():
        pytest.skip("only CPUs choose among kernels")
    marking = kernel.Kernel(lambda x, gamma, beta: (x * 7, beta, gamma), None)
    monkeypatch.setattr(kernel, "_compiled", lambda rank, epsilon: marking)

    def compiles(shape, free_axes):
        layer, x = built(shape, 1), np.ones(shape, "float32")
        return traced(free_axes)(lambda x, dy: layer(x, training=True), shape)(x, x)[0, 0, 0] == 7

    assert compiles((33, 4, 8000), [])
    assert not compiles((32, 4, 8000), [0])
    assert not compiles((32, 4, 8000), [2])
    assert not compiles((32, 4, 7000), [])


@tensorflow_only
def test_layers_with_free_shapes_share_one_large_kernel():
    """`fit` traces again for its last, shorter batch, and waits for every operation traced."""
    import tensorflow as tf

    from keras_bn.kernels import tensorflow as kernel

    if not kernel._on_cpu_kernels():
        pytest.skip("only CPUs choose among kernels")

    def copies(*channels):
        specs = [tf.TensorSpec((None, 32, 32, n)) for n in channels]
        stack = [built(spec.shape, -1) for spec in specs]
        step = tf.function(
            lambda *xs: [layer(x, training=True) for layer, x in zip(stack, xs, strict=True)],
            autograph=False,
        )
        functions = step.get_concrete_function(*specs).graph.as_graph_def().library.function
        return sum(node.op == "MatMul" for function in functions for node in function.node_def)

    assert copies(8, 12, 16) == copies(8) > 0


@tensorflow_only
@pytest.mark.thorough
@pytest.mark.parametrize("onednn", ["0", "1"])
def test_kernels_with_onednn_off_and_on(onednn):
    check = "from keras_bn.kernels.tensorflow import IsMklEnabled as on; print(int(on()))"
    if python("-c", check, TF_ENABLE_ONEDNN_OPTS="1").stdout.strip() == "0":
        pytest.skip("this TensorFlow has no oneDNN")
    assert python("-c", check, TF_ENABLE_ONEDNN_OPTS=onednn).stdout.strip() == onednn
    process = python("-m", "pytest", "-q", __file__, TF_ENABLE_ONEDNN_OPTS=onednn)
    assert process.returncode == 0, process.stdout[-3000:]


@torch_only
def test_pytorch_launches_fewer_operations_than_keras_layer_and_waits_for_none():
    """On the meta device, which takes a GPU's path and raises where a value would be read."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        launches = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.launches += not function.is_view
            return function(*args, **(kwargs or {}))

    def launches(kind, device):
        with keras.device(device):
            layer, x = kind(), torch.ones(64, 28, 28, 32, device=device, requires_grad=True)
            dy = torch.ones_like(layer(x, training=True))
            with Counting() as counting:
                torch.autograd.grad(layer(x, training=True), [x, layer.gamma.value], dy)
        return counting.launches

    assert launches(BatchNorm, "meta") < launches(layers.BatchNormalization, "cpu")


@torch_only
@pytest.mark.parametrize("shape", [(8, 5), (4, 100, 3), (4, 100, 16)])
def test_pytorch_outputs_are_contiguous_and_can_be_changed_in_place(shape, rng):
    x, dy = rng.normal(size=(2, *shape)).astype("float32")
    layer = BatchNorm()
    inputs, cotangent = map(ops.convert_to_tensor, (x, dy))
    y, dx = pull_back(lambda x: layer(x, training=True).mul_(2), [inputs], cotangent)
    assert y.is_contiguous()
    np.testing.assert_allclose(numpy(dx), reference(x, 2.0, dy=dy)[1], atol=1e-5)


@torch_only
def test_pytorch_takes_permuted_and_strided_inputs(rng):
    x = ops.convert_to_tensor(rng.normal(size=(6, 8, 10, 20)).astype("float32"))
    for view in (x.permute(0, 2, 3, 1), x[:, ::2, :, ::2], x.transpose(1, 2)):
        y = BatchNorm()(view, training=True)
        np.testing.assert_allclose(numpy(y), reference(numpy(view)), atol=1e-5)


@torch_only
def test_pytorch_transforms_and_compiles_the_layer(rng):
    import torch

    x, dy = rng.normal(size=(2, 600, 9)).astype("float32")
    layer = built(x.shape, -1)
    run, weights = training_pass(layer), layer.trainable_variables
    wanted = reference(x, numpy(layer.gamma), numpy(layer.beta), dy=dy)
    x, dy = map(ops.convert_to_tensor, (x, dy))
    dx = torch.func.grad(lambda x: (run(x, *weights) * dy).sum())(x)
    y = torch.compile(lambda x: layer(x, training=True), backend="eager")(x)
    np.testing.assert_allclose([numpy(y), numpy(dx)], wanted[:2], atol=1e-5)
