"""Plans fused kernels as loop nests, in a form that every back end can print."""
