"""Runs the compiler's calls of cuDNN through its backend API."""
