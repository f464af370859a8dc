"""What a user can ask for, as data. This layer imports nothing else of ours."""

from poptorch_like.options.errors import ConfigFileError
from poptorch_like.options.options import Options

__all__ = ["ConfigFileError", "Options"]
