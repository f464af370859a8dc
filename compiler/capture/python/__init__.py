"""The Python side of a trace: the arguments, the parameters and the state that forward reads."""
