"""`python -m fastlin` prints which back ends are live, and why."""

from importlib.metadata import PackageNotFoundError, version

import torch

from ._kernels import status


def main() -> None:
    try:
        release = version("fastlin")
    except PackageNotFoundError:
        release = "(not installed)"
    print(f"fastlin {release}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    cards = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in (torch.device("cpu"), *(cards or [torch.device("cuda")])):
        print(
            f"\n{device}" + (f" ({torch.cuda.get_device_name(device)})" if device in cards else "")
        )
        for back_end, remark in status(device).items():
            print(f"  {back_end:<8}{remark}")


if __name__ == "__main__":
    main()
