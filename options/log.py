"""The library's logger, and its warnings."""

import logging
import os
import sys
import warnings
from pathlib import Path

_LEVELS = {
    "TRACE": (0, 5),
    "TRACE_ALL": (0, 5),
    "DEBUG": (1, logging.DEBUG),
    "DEBUG_IR": (1, logging.DEBUG),
    "INFO": (2, logging.INFO),
    "WARN": (3, logging.WARNING),
    "ERR": (4, logging.ERROR),
    "OFF": (6, logging.CRITICAL + 1),
}

_FORMAT = logging.Formatter("[%(asctime)s] [%(name)s] [%(levelname)s] %(message)s")

logger = logging.getLogger("poptorch::python")

PACKAGE = Path(sys.modules["poptorch_like"].__path__[0])
LAYERS = tuple(
    Path(__file__).resolve().parents[1] / name for name in ("options", "ops", "compiler", "runtime")
)
"""In a checkout they lie beside the package, and symlinks or an editable install lead there."""
OWN_FOLDERS = tuple(f"{folder}{os.sep}" for folder in (PACKAGE, *LAYERS))


def setLogLevel(level: str | int) -> None:
    """Set the level by name or number: TRACE 0, DEBUG 1, INFO 2, WARN 3, ERR 4 or OFF 6."""
    for name, (number, threshold) in _LEVELS.items():
        if level in (name, number, str(number)):
            logger.setLevel(threshold)
            return
    raise ValueError(f"Invalid log level {level!r}. Use one of {', '.join(_LEVELS)}, or 0-4 or 6.")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a Python warning that points at the first caller outside this library."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(OWN_FOLDERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


class _StandardStream(logging.Handler):
    """Looks the stream up for each line, so that it follows redirection and capture."""

    def __init__(self, stream: str) -> None:
        super().__init__()
        self._stream = stream

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=getattr(sys, self._stream), flush=True)
        except Exception:
            self.handleError(record)


_applied: dict[str, str] = {}


def follow_environment() -> None:
    """Apply those of the log's variables that have changed since the last call."""
    if destination := _changed("POPTORCH_LOG_DEST", "stderr"):
        handler = (
            _StandardStream(destination)
            if destination in ("stderr", "stdout")
            else logging.FileHandler(destination, encoding="utf-8", delay=True)
        )
        handler.setFormatter(_FORMAT)
        logger.handlers = [each for each in logger.handlers if each.formatter is not _FORMAT]
        logger.addHandler(handler)
    if level := _changed("POPTORCH_LOG_LEVEL", "WARN"):
        try:
            setLogLevel(level.upper())
        except ValueError as error:
            raise ValueError(f"POPTORCH_LOG_LEVEL: {error}") from None


def _changed(variable: str, default: str) -> str | None:
    before = _applied.get(variable)
    value = _applied[variable] = os.environ.get(variable) or default
    return None if value == before else value


follow_environment()
