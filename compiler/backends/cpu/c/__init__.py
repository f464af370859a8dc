"""The C back end of the kernel generator."""
