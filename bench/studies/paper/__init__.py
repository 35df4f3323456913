"""The experiments of Wilson et al. (arXiv:2605.30741). docs/experiments.md lists the commands."""
