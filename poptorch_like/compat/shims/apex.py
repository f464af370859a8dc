from poptorch_like import compat

if __name__ == "apex":
    compat._take_over(__name__)
