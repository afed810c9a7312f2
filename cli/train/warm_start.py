"""`--start-from`: a new run that begins at stored weights."""

from pathlib import Path

from ...models import _weights
from ...models._layers import Tensors
from ..errors import RunError


def take_over(source: Path, params: Tensors, state: Tensors) -> tuple[Tensors, Tensors, list[str]]:
    """The stored tensors in place of these, and the names of those that stay new for want of one.

    Other classes or channels change a model's first and last layers. More than that is another model.
    """
    file = source / _weights.FILE_NAME if source.is_dir() else source
    try:
        stored_params, stored_state = _weights.load_weights(file)
    except ValueError as error:
        raise RunError(str(error)) from error
    stored, fresh = stored_params | stored_state, params | state
    for name in stored.keys() & fresh.keys():
        if (stored[name].ndim, fresh[name].ndim) == (5, 4):  # the run took colours for a volume's last axis
            stored[name] = stored[name].sum(-1)
    new = [name for name, x in fresh.items() if name not in stored or stored[name].shape != x.shape]
    if stored.keys() != fresh.keys() or len(new) > len(fresh) / 4:
        advice = "give the model, --width, --depth and --image-size that it was trained with"
        raise RunError(f"{file} is of another model: {advice}")
    taken = {name: stored[name].astype(x.dtype) for name, x in fresh.items() if name not in new}
    params, state = ({name: taken.get(name, x) for name, x in part.items()} for part in (params, state))
    return params, state, new
