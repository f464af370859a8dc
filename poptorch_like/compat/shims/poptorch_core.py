from poptorch_like import compat

if __name__ == "poptorch_core":
    compat._take_over(__name__)
