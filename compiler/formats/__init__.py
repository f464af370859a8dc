"""How executables are written to files and to the cache, and read back."""
