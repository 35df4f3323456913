"""Errors, argument checks, memory, digests, files, threads, ranks and the log."""
