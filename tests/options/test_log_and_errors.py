import logging
import pickle

import pytest

import poptorch_like as poptorch
from poptorch_like.options.errors import MissingOp, SourceLine


def test_every_log_level_by_name_and_by_number():
    logger = logging.getLogger("poptorch::python")
    before = logger.level

    def thresholds(*levels):
        return [poptorch.setLogLevel(level) or logger.level for level in levels]

    try:
        named = thresholds("TRACE", "DEBUG", "INFO", "WARN", "ERR", "OFF")
        assert named == sorted(set(named)) == thresholds(0, 1, 2, 3, 4, 6)
        assert thresholds("TRACE_ALL", "DEBUG_IR") == named[:2]
        with pytest.raises(ValueError, match="Invalid log level"):
            poptorch.setLogLevel(5)
    finally:
        logger.setLevel(before)


def test_the_log_follows_a_redirected_stderr(capsys):
    logging.getLogger("poptorch::python").warning("Hello.")
    assert capsys.readouterr().err.endswith("[poptorch::python] [WARNING] Hello.\n")


def test_errors_keep_their_fields_through_pickling():
    line = SourceLine("model.py", 3, "forward")
    for error in (
        poptorch.RecoverableError("What.", line, "Try this."),
        poptorch.UnsupportedOpError([MissingOp("aten.nonzero", "no reason", line)]),
    ):
        twin = pickle.loads(pickle.dumps(error))
        assert isinstance(twin, poptorch.Error)
        assert str(twin) == twin.message == error.message
        assert twin.location == "model.py:3, in forward"
    assert poptorch.RecoverableError().recovery_action == "IPU_RESET"
