"""The executor that the two wrappers return, which joins the compiler to the runtime."""

import functools
from typing import TYPE_CHECKING

from poptorch_like import _moved

if not TYPE_CHECKING:
    __getattr__ = functools.partial(_moved.find, __name__)
