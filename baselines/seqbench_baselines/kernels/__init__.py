"""Forward and backward passes for float32 on the CPU, in Numba. Each stands in for a plain torch function."""
