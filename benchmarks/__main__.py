"""`python -m benchmarks [SECTION ...]` prints Markdown tables. Every result is checked before it is timed."""

import argparse
import os
import random

import jax

from benchmarks import causal, detection, earnings, published, pytorch, shipped, steps, tuning, warping
from handgrad.ops._tools.plan import device_kind

SECTIONS = ["steps", "models", "published", "warping", "causal", "detection", "methods", "tuning"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} (default: all)"
    )
    parser.add_argument("--seed", type=int, default=random.randrange(10_000), help="for the sampled layers")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown sections {sorted(unknown)}: choose from {SECTIONS}")
    rival = f"PyTorch {pytorch.torch.__version__}" if pytorch.AVAILABLE else "no PyTorch for this device"
    print(f"JAX {jax.__version__} on {device_kind()}, {os.cpu_count()} cores; {rival}")

    for section in arguments.sections or SECTIONS:
        match section:
            case "steps":
                steps.against_rivals()
            case "models":
                shipped.against_rivals()
            case "published":
                published.against_rivals(arguments.seed)
            case "warping":
                warping.against_rivals()
            case "causal":
                causal.against_rivals()
                causal.growth()
            case "detection":
                detection.against_rivals()
                detection.growth()
            case "methods":
                earnings.without_each()
            case "tuning":
                tuning.explaining()
                tuning.tuning()


main()
