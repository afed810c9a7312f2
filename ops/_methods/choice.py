"""What the caller asked for. It travels with each problem, so that gradients and `jit`'s key keep it."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Choice:
    default: str = "auto"  # or "plain"
    without: frozenset[str] = frozenset()
    # A plan's pairs of a problem's key and a method, and the platform that they were timed on.
    planned: frozenset[tuple[str, str]] = dataclasses.field(default=frozenset(), repr=False)
    planned_for: str | None = dataclasses.field(default=None, repr=False)
    # For `tune` and the tests: a method to take wherever it is a candidate, and a platform to stand in for.
    forced: str | None = dataclasses.field(default=None, repr=False)
    as_platform: str | None = dataclasses.field(default=None, repr=False)

    @property
    def allows_hints(self) -> bool:
        """Whether the code around a method may steer the compiler."""
        return self.default != "plain"
