"""Apex's update formulas in float64 numpy, sharing nothing with the library.

Each takes a weight `p`, its gradient `g`, its state `s` (zeros at first) and the settings `h`,
and returns the new weight. `h.t` is the group's step and `h.G` the norm of all gradients.
"""

import numpy as np
from numpy.linalg import norm


def _corrections(h):
    return [1 - beta**h.t if h.bias_correction else 1 for beta in h.betas]


def _adam_update(p, g, s, h, beta3):
    (beta1, beta2), (c1, c2) = h.betas, _corrections(h)
    g = g if h.adam_w_mode else g + h.weight_decay * p
    s["m"] = beta1 * s["m"] + beta3 * g
    s["v"] = beta2 * s["v"] + (1 - beta2) * g**2
    u = (s["m"] / c1) / (np.sqrt(s["v"] / c2) + h.eps)
    return u + h.weight_decay * p if h.adam_w_mode else u


def _beta3(h):
    return 1 - h.betas[0] if h.grad_averaging else 1


def adam(p, g, s, h):
    return p - h.lr * _adam_update(p, g, s, h, 1 - h.betas[0])


def lamb(p, g, s, h):
    u = _adam_update(p, g / max(1, h.G / h.max_grad_norm), s, h, _beta3(h))
    adapts = (h.weight_decay or h.use_nvlamb) and norm(p) and norm(u)
    return p - h.lr * (norm(p) / norm(u) if adapts else 1) * u


def novograd(p, g, s, h):
    (beta1, beta2), (c1, c2) = h.betas, _corrections(h)
    size = norm(g) if h.norm_type == 2 else abs(g).max()
    n = s.get("n", 0 if h.init_zero else size)
    if h.norm_type == 2:
        s["n"] = np.sqrt(beta2 * n**2 + (1 - beta2) * size**2)
    else:
        s["n"] = beta2 * n + (1 - beta2) * size
    d = s["n"] / np.sqrt(c2) + h.eps
    if h.reg_inside_moment:
        s["m"] = beta1 * s["m"] + _beta3(h) * (g / d + h.weight_decay * p)
        return p - h.lr * s["m"] / c1
    s["m"] = beta1 * s["m"] + _beta3(h) * g
    return p - h.lr * (s["m"] / c1 / d + h.weight_decay * p)


def sgd(p, g, s, h):
    g = g if h.wd_after_momentum else g + h.weight_decay * p
    if h.momentum:
        s["b"] = h.momentum * s["b"] + (1 - h.dampening) * g if "b" in s else g
        g = g + h.momentum * s["b"] if h.nesterov else s["b"]
    return p - h.lr * (g + h.weight_decay * p if h.wd_after_momentum else g)


def adagrad(p, g, s, h):
    g = g if h.adagrad_w_mode else g + h.weight_decay * p
    s["h"] = s["h"] + g**2
    u = g / (np.sqrt(s["h"]) + h.eps)
    return p - h.lr * (u + h.weight_decay * p if h.adagrad_w_mode else u)


def larc(p, g, h, trust_coefficient=0.02, clip=True, eps=1e-8):
    """The gradient that the inner optimizer gets."""
    if not (norm(p) and norm(g)):
        return g
    a = trust_coefficient * norm(p) / (norm(g) + h.weight_decay * norm(p) + eps)
    return (min(a / h.lr, 1) if clip else a) * (g + h.weight_decay * p)
