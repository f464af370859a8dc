"""The CPU back end: its passes, and kernels that are generated as C."""
