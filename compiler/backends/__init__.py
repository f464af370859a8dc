"""The targets that a program can be optimized for, each with its passes and its emitter."""
