"""Adding data to a fitted posterior."""
