"""fastlin against torch.func: run `python -m bench --help` in the checkout."""
