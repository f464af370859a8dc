from poptorch_like import compat

if __name__ == "popart":
    compat._take_over(__name__)
