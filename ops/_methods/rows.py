"""What `explain` and `tune` say of each problem."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Row:
    operator: str
    part: str
    shapes: str
    method: str
    chain: tuple[str, ...]  # `method`, and those that it hands simpler problems to
    candidates: tuple[str, ...]
    count: int  # how often one call meets it
    note: str = ""
    problem: str = ""  # its key in a plan


@dataclasses.dataclass(frozen=True)
class TimedRow(Row):
    auto: str = ""  # the method that the rules give
    times: dict[str, float] = dataclasses.field(default_factory=dict)  # in seconds
    errors: dict[str, float] = dataclasses.field(default_factory=dict)  # over plain's largest value
    dropped: dict[str, str] = dataclasses.field(default_factory=dict)  # and why
