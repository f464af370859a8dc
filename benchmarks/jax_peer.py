"""JAX as a peer: a network's layers written as JAX functions, and the whole step jitted."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from jax import numpy as jnp
from torch import Tensor, nn

Weights = dict[str, jax.Array]


def _linear(w: Weights, x: jax.Array, prefix: str = "") -> jax.Array:
    return x @ w[f"{prefix}weight"].T + w[f"{prefix}bias"]


def _convolution(layer: Any, w: Weights, x: jax.Array, key: jax.Array) -> jax.Array:
    """Images are channels-last throughout, as XLA prefers."""
    padding, layout = [(p, p) for p in layer.padding], ("NHWC", "OIHW", "NHWC")
    y = jax.lax.conv_general_dilated(x, w["weight"], layer.stride, padding, None, None, layout)
    return y + w["bias"]


def _max_pool(layer: Any, w: Weights, x: jax.Array, key: jax.Array) -> jax.Array:
    window, strides = ((1, size, size, 1) for size in (layer.kernel_size, layer.stride))
    return jax.lax.reduce_window(x, -math.inf, jax.lax.max, window, strides, "VALID")


def _encoder_layer(layer: Any, w: Weights, x: jax.Array, key: jax.Array) -> jax.Array:
    rate, keys = layer.dropout.p, iter(jax.random.split(key, 4))

    def dropped(y: jax.Array) -> jax.Array:
        return jax.random.bernoulli(next(keys), 1 - rate, y.shape) * y / (1 - rate) if rate else y

    def normed(y: jax.Array, name: str) -> jax.Array:
        return jax.nn.standardize(y, epsilon=1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]

    packed = _linear(w, x, "self_attn.in_proj_")
    q, k, v = packed.reshape(*x.shape[:2], 3, layer.self_attn.num_heads, -1).transpose(
        2, 0, 3, 1, 4
    )
    attended = dropped(jax.nn.softmax(q @ k.mT / math.sqrt(q.shape[-1]))) @ v
    attended = _linear(w, attended.swapaxes(1, 2).reshape(x.shape), "self_attn.out_proj.")
    x = normed(x + dropped(attended), "norm1")
    hidden = dropped(jax.nn.gelu(_linear(w, x, "linear1."), approximate=False))
    return normed(x + dropped(_linear(w, hidden, "linear2.")), "norm2")


_LAYERS: dict[type, Callable[[Any, Weights, jax.Array, jax.Array], jax.Array]] = {
    nn.Linear: lambda layer, w, x, key: _linear(w, x),
    nn.ReLU: lambda layer, w, x, key: jax.nn.relu(x),
    nn.Flatten: lambda layer, w, x, key: jnp.moveaxis(x, -1, 1).reshape(len(x), -1),
    nn.Embedding: lambda layer, w, x, key: w["weight"][x],
    nn.Conv2d: _convolution,
    nn.MaxPool2d: _max_pool,
    nn.TransformerEncoderLayer: _encoder_layer,
}


def can_run(net: nn.Module) -> bool:
    is_float32 = all(x.dtype == torch.float32 and x.is_cpu for x in net.parameters())
    return is_float32 and isinstance(net, nn.Sequential) and all(type(x) in _LAYERS for x in net)


def trainer(net: nn.Module, optimizer: Any, batch: tuple[Tensor, ...]) -> Callable[[], Tensor]:
    """One step of Adam on the cross entropy, from a copy of the network's weights."""
    layers, settings = list(net.children()), optimizer.defaults
    (beta1, beta2), rate, eps = settings["betas"], settings["lr"], settings["eps"]

    def loss_of(weights: list[Weights], x: jax.Array, labels: jax.Array, key: jax.Array) -> Any:
        x = jnp.moveaxis(x, 1, -1) if x.ndim == 4 else x
        for layer, w, own in zip(layers, weights, jax.random.split(key, len(layers)), strict=True):
            x = _LAYERS[type(layer)](layer, w, x, own)
        return -jnp.take_along_axis(jax.nn.log_softmax(x), labels[..., None], -1).mean()

    def update(state: Any, x: jax.Array, labels: jax.Array) -> Any:
        weights, first, second, count = state
        key, count = jax.random.fold_in(jax.random.key(0, impl="rbg"), count), count + 1
        loss, grads = jax.value_and_grad(loss_of)(weights, x, labels, key)
        first = jax.tree.map(lambda m, g: beta1 * m + (1 - beta1) * g, first, grads)
        second = jax.tree.map(lambda v, g: beta2 * v + (1 - beta2) * g * g, second, grads)
        size, correction = rate / (1 - beta1**count), 1 - beta2**count
        weights = jax.tree.map(
            lambda w, m, v: w - size * m / (jnp.sqrt(v / correction) + eps), weights, first, second
        )
        return (weights, first, second, count), loss

    start = [{k: jnp.array(x.numpy()) for k, x in each.state_dict().items()} for each in layers]
    state = (start, *(jax.tree.map(jnp.zeros_like, start) for _ in range(2)), jnp.array(0))
    jitted, inputs = jax.jit(update, donate_argnums=0), [jnp.array(x.numpy()) for x in batch]

    def step() -> Tensor:
        nonlocal state
        state, loss = jax.block_until_ready(jitted(state, *inputs))
        return torch.from_numpy(np.array(loss))

    return step


def matmul(a: Tensor, b: Tensor) -> Callable[[], object]:
    left, right = jnp.array(a.numpy()), jnp.array(b.numpy())
    return lambda: (left @ right).block_until_ready()
