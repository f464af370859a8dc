from poptorch_like import compat

if __name__ == "libpvti":
    compat._take_over(__name__)
