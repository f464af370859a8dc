from poptorch_like import compat

if __name__ == "popdist":
    compat._take_over(__name__)
