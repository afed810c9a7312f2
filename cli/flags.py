"""What the commands' flags are declared with."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple


class Flag(NamedTuple):
    """A flag of a task's own. Without a `kind` it is a switch."""

    name: str
    kind: Callable[[str], object] | None
    help: str
    metavar: str = "N"


def group(parser: argparse.ArgumentParser, title: str) -> Callable[..., None]:
    """Starts a section of `--help`, and returns `add(flag, kind, text)`. No `kind` makes a switch."""
    section = parser.add_argument_group(title)

    def add(flag: str, kind: Callable[[str], object] | None, text: str, **more: Any) -> None:
        how: dict[str, Any] = {"type": kind, "metavar": "N"} | more if kind else {"action": "store_true"}
        section.add_argument(flag, help=text, **how)

    return add


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def number(kind: type, low: int, high: float = 2**31 - 1) -> Callable[[str], object]:
    def parse(text: str) -> object:
        value = kind(text)
        if not (math.isfinite(value) and low <= value <= high):
            raise argparse.ArgumentTypeError(f"must be finite and from {low} to {high}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse's message quotes it
    return parse


def positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"must be finite and above 0, not {text}")
    return value


def path(text: str) -> Path:
    if re.match(r"[a-zA-Z][\w+.-]+://", text):
        raise argparse.ArgumentTypeError(f"{text} is a URL; give a local path, or mount it as one")
    return Path(text).expanduser()


def address(text: str) -> str:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise argparse.ArgumentTypeError(f"must be HOST:PORT, not {text}")
    return text


count = number(int, 1)


def add_value_range(add: Callable[..., None], default: str) -> None:
    class Ascending(argparse.Action):
        def __call__(self, parser: Any, flags: Any, values: Any, option_string: str | None = None) -> None:
            if not -math.inf < values[0] < values[1] < math.inf:
                parser.error("--value-range takes two finite numbers, the lower first")
            flags.value_range = tuple(values)

    text = f"the stored values that are black and white (default: {default})"
    add("--value-range", float, text, nargs=2, metavar=("LOW", "HIGH"), action=Ascending)
