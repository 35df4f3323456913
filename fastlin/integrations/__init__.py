"""fastlin under other libraries: `laplace`, `curvlinops`, `scipy` and `torch_uncertainty`.

Each is a module that is imported by name, and that imports its own library.
"""

__all__: list[str] = []
