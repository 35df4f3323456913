"""The stable processes against a Gaussian process and the NNGP, on functions with jumps."""
