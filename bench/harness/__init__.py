"""How benchmarks are run: timing, process isolation, agreement checks and results files."""
