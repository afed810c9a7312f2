"""What differs between the models in training. Each file `MODEL.py` here gives `handgrad train MODEL`.

It names its subclass of `Task` as `TASK`. `--help` reads these files, so they import optax, `pictures` and
the readers of data only inside methods.
"""

import importlib
import pkgutil

from ._task import Batch, Task

__all__ = ["TASKS", "Batch", "Task"]

TASKS: dict[str, type[Task]] = {
    module.name: importlib.import_module(f".{module.name}", __name__).TASK
    for module in pkgutil.iter_modules(__path__)
    if not module.name.startswith("_")
}
