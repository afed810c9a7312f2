"""A stored model, ready to use."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ..pixels.preprocessing import Preprocessing
from . import dcgan, mobilenet, resnet, unet
from ._hub_configs import timm_recipe
from ._layers import Layers, Shape, Tensors, fold_norms
from ._pretrained import Source, open_stored


@dataclasses.dataclass(frozen=True)
class Model:
    """What `load_model` returns."""

    kind: str  # "resnet", "mobilenet", "unet" or "dcgan"
    apply: Callable[[ArrayLike], Array] = dataclasses.field(repr=False)
    input_shape: Shape  # of one example
    classes: list[str]
    preprocess: Preprocessing
    activation: str | None = (
        "softmax"  # or "sigmoid", which makes probabilities of logits; `None` in regression
    )


def load_model(source: Source, *, value_range: tuple[float, float] | None = None) -> Model:
    """Loads a run's folder, a `.safetensors` file or a hub name for inference, with its norms folded.

    `model.preprocess(images)` makes a batch of paths, Pillow images or arrays, as training made its own.
    `model.apply(batch)` is a pure function, and a pytree of the weights. It gives one logit for each of
    `model.classes`, per image or per pixel. A GAN's maps normal noise `(N, *model.input_shape)` to images
    in [0, 1]. `value_range` gives the stored values that are black and white, in place of those recorded.

    >>> import tempfile
    >>> from handgrad.models import save_weights
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     weights = unet.init(jax.random.key(0), width=2, depth=1)
    ...     save_weights(f"{folder}/model.safetensors", *weights, {"shape": "[8, 8, 1]"})
    ...     model = load_model(folder)
    >>> batch = model.preprocess(np.zeros((30, 40), np.uint8))
    >>> jax.jit(model.apply)(batch).shape, model.classes
    ((1, 8, 8, 2), ['0', '1'])
    """
    kind, params, state, classes, preprocess, faults, problem = open_stored(source)
    is_a_run = preprocess is not None and preprocess.resizing in ("crop", "linear")  # it may be of any ResNet
    if faults and not is_a_run:
        raise ValueError(faults)
    if kind == "resnet" and not faults and "fc.weight" not in params:
        raise ValueError(
            f"{source} is a ResNet with no head, so it predicts nothing: use resnet.load_pretrained"
        )
    if kind == "dcgan":
        params = {name: x for name, x in params.items() if name.startswith("generator.")}
        input_shape: Shape = params["generator.0.conv.weight"].shape[:1]
    else:
        stem = params.get("conv1.weight" if kind == "resnet" else "stem.conv.weight", np.zeros(0))
        if not preprocess and stem.shape[1:] != ((3, 7, 7) if kind == "resnet" else (3, 3, 3)):
            advice = 'save them with metadata such as {"shape": "[64, 64, 3]"}'
            raise ValueError(f"{source} does not record the input size of its weights: {advice}")
        preprocess = preprocess or timm_recipe()
        input_shape = preprocess.shape

    try:
        folded = jax.jit(functools.partial(fold_norms, transposed=kind == "dcgan"))(params, state)
        apply = jax.tree_util.Partial(_FORWARD[kind], folded)
        output = jax.eval_shape(apply, jax.ShapeDtypeStruct((1, *input_shape), np.float32))
    except (KeyError, ValueError, TypeError) as error:
        raise ValueError(faults or f"{source} is not a whole {kind} ({error!r})") from error
    count = 0 if kind == "dcgan" else output.shape[-1]
    if classes and len(classes) != count:
        raise ValueError(f"{source} names {len(classes)} classes, but its weights give {count}")
    preprocess = preprocess or Preprocessing(output.shape[1:])
    if value_range is not None:
        black, white = map(float, value_range)
        if not -math.inf < black < white < math.inf:
            raise ValueError(f"value_range must be finite, with black below white, not {value_range}")
        preprocess = dataclasses.replace(preprocess, value_range=(black, white), range_is_given=True)
    is_sigmoid = count == 1 or problem == "multi_label_classification"
    activation = None if problem == "regression" else "sigmoid" if is_sigmoid else "softmax"
    classes = classes or [str(index) for index in range(count)]
    return Model(kind, apply, input_shape, classes, preprocess, activation)


def _segment(params: Tensors, x: ArrayLike, inside: Array | None = None) -> Array:
    logits = unet._logits(Layers(params, {}, False, None, None), x, inside)
    # A two-class U-Net has one output: how far the foreground's logit is above the background's.
    return jnp.concatenate([jnp.zeros_like(logits), logits], -1) if logits.shape[-1] == 1 else logits


_FORWARD: dict[str, Callable[[Tensors, ArrayLike], Array]] = {
    "resnet": lambda params, x: resnet.apply(params, {}, x, training=False)[0],
    "mobilenet": lambda params, x: mobilenet.apply(params, {}, x, training=False)[0],
    "unet": _segment,
    "dcgan": lambda params, z: (dcgan.apply(params, {}, z, training=False)[0] + 1) / 2,
}
