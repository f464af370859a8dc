from poptorch_like import compat

if __name__ == "amp_C":
    compat._take_over(__name__)
