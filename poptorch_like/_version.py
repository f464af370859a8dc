"""This library's version, and those of torch and ONNX Runtime that it is known to work with."""

import contextlib
import sys
from collections.abc import Iterator

__version__ = "0.1.0"
KNOWN_TO_WORK = {"torch": "2.11 to 2.14", "onnxruntime": "1.32"}


@contextlib.contextmanager
def private_names_of(package: str) -> Iterator[None]:
    """Inside, a name that this version of `package` lacks gives an error that says what to do."""
    try:
        yield
    except (AttributeError, ImportError, KeyError) as error:
        if package not in sys.modules:
            raise
        raise ImportError(
            f"{package} {sys.modules[package].__version__} lacks something that poptorch_like "
            f"needs: {error}. Install a version that is known to work: {KNOWN_TO_WORK[package]}."
        ) from error
