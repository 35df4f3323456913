"""Each kernel in plain PyTorch: its definition, and what runs where no faster back end does.

T counts samples and P parameters. The state (offsets, velocity, and slices of them) is float32 or
float64, has unit stride along its columns and any stride between samples. Every other
floating-point argument is in the working dtype, which is the state's or, beside a float32 state,
bfloat16; exceptions are noted. Those arguments may have any strides.
"""
