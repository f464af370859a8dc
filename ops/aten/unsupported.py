"""Why an operator has neither a rule nor a decomposition."""

import functools
import re
from typing import Any

_REASONS = {
    "matrix factorisations, and what rests on them, are left out": r"_?linalg_.*|cholesky.*"
    r"|_cholesky_solve_helper|geqrf|ormqr|lu_unpack|triangular_solve|svd",
    "exotic special functions are left out": r"special_.*|igammac?|.*bessel.*",
    "sparse tensors are left out": r".*sparse.*",
}


@functools.cache
def why_missing(op: Any) -> str | None:
    """The reason, for an operator that is left out on purpose."""
    name = op.overloadpacket.__name__ if op.namespace in ("aten", "prims") else ""
    return next((why for why, names in _REASONS.items() if re.fullmatch(names, name)), None)
