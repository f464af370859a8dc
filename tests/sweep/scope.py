"""The OpInfo entries that are left out on purpose. They must be refused, never wrong."""

import re

# Patterns for the whole of an entry's name, `name` or `name@variant`.
_LEFT_OUT = {
    "sparse tensors": r"sparse\..*|to_sparse",
    "matrix factorisations": r"cholesky.*|geqrf|lu.*|ormqr|qr|svd.*|pca_lowrank|pinverse|logdet"
    r"|triangular_solve|matrix_exp|norm@nuc|linalg\.(det|cholesky|cond|eig|householder|ldl|lstsq"
    r"|qr|slogdet|lu|inv|solve(?!_triangular)|matrix_rank|pinv|svd|tensorinv|tensorsolve"
    r"|matrix_sqrth).*",
    "exotic special functions": r"igammac?|special\.(airy_ai|.*bessel.*|.*polynomial.*)",
    "Python values that depend on the data": r"item|equal|allclose",
}
# Entries of which only some samples are left out, and what the refusal of those must say.
PARTLY_LEFT_OUT = {
    "linalg.norm": "factorisation",
    "linalg.norm@subgradients_at_zero": "factorisation",
    "linalg.matrix_norm": "factorisation",
    "linalg.matrix_power": "factorisation",
    "norm": "factorisation",
    "tensor_split": "reads a tensor's value",
    "nn.functional.one_hot": "reads a tensor's value",
}
# Which of several equal entries these point at is unspecified, and integer samples have many.
# With each, the position of `dim` among the arguments after the input.
UNSPECIFIED_TIES = {"kthvalue": 1, "topk": 1, "mode": 0, "sort": 0, "argsort": 0}
# These have hundreds of samples, of which so many seeded ones are run.
SAMPLE_LIMITS = {"unique": 25, "unique_consecutive": 25}
# What these return is whatever the memory held.
UNINITIALISED = re.compile(r"(new_)?empty.*|resize_.*")


def left_out(name):
    """The reason why an entry is out of scope, or None."""
    return next((why for why, names in _LEFT_OUT.items() if re.fullmatch(names, name)), None)
