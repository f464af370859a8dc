"""Complex tensors, which a graph holds as pairs of reals. Importing this fills their table."""

from poptorch_like.ops.complex import arithmetic, fourier, partwise
from poptorch_like.ops.complex.pairs import COMPLEX_RULES, Complex, involves_complex

__all__ = [
    "COMPLEX_RULES",
    "Complex",
    "arithmetic",
    "fourier",
    "involves_complex",
    "partwise",
]
