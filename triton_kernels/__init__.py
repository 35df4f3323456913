"""Triton kernels, one with its launcher in each module.

Launchers trust their arguments: `fastlin._kernels.triton` validates them, and the references in
`fastlin._kernels.reference` define what each one computes. No launcher waits for the device.

A kernel is compiled for its tile, dtypes and alignment, never for a size or a stride. Tiles are
chosen from the compiler's account of registers and shared memory, not from timings.
"""
