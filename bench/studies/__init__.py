"""Separate experiments, each with a `main(argv)` that `python -m bench study NAME` runs."""
