from poptorch_like import compat

if __name__ == "horovod":
    compat._take_over(__name__)
