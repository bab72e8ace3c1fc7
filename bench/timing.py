"""What the comparisons with PyTorch share: timing, checking and printing."""

import sys
import time
from statistics import median

import torch

import tenon

NAMES = ("eager PyTorch", "torch.compile", "Tenon")


def timed(call, *arguments):
    """The seconds that a call and its queued work take, and its result."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    result = call(*arguments)
    wait()
    return time.perf_counter() - start, result


def median_seconds(calls, turns=5, calls_per_turn=4):
    samples = [[] for _ in calls]
    for _ in range(turns):
        for call, seconds in zip(calls, samples, strict=True):
            call()
            seconds += [timed(call)[0] for _ in range(calls_per_turn)]
    return [median(seconds) for seconds in samples]


def distance(got, wanted):
    return float((got.double() - wanted.double()).norm() / wanted.double().norm())


def check(title, name, got, wanted, bound):
    if got.shape != wanted.shape or not distance(got, wanted) <= bound:
        sys.exit(f"{title}: the result of {name} is wrong: over {bound:.1e} from the right one.")


def milliseconds(seconds):
    return f"{seconds * 1e3:.3g} ms"


def start_table(device, dtype_name, small):
    """Checks that the device is there, and prints what goes above the rows."""
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. To try the script without one: --device cpu --small")
    hardware = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(
        f"{hardware}, {dtype_name}{', toy sizes' if small else ''}. "
        f"Tenon {tenon.__version__}, PyTorch {torch.__version__}. Medians.\n\n"
        "| Work | Eager | torch.compile | Tenon | Tenon's time over torch.compile's |\n"
        "|---|---|---|---|---|"
    )


def print_row(title, seconds, describe, with_eager=False):
    """`seconds` has eager PyTorch's, torch.compile's and Tenon's, or None for each not measured."""
    cells = ["" if each is None else describe(each) for each in seconds]
    ratio = f"{seconds[2] / seconds[1]:.2f}" if seconds[1] else ""
    if with_eager:
        ratio += f" | {seconds[2] / seconds[0]:.2f}"
    print(f"| {title} | {' | '.join(cells)} | {ratio} |", flush=True)
