"""Makes a dataset of arrays that are in memory, as those of IDX and `.npz` files are."""

import hashlib
from collections.abc import Sequence

import numpy as np
from PIL import Image

from ...models._layers import Shape
from ..errors import DataError
from .dataset import Dataset, Example, Request, Split, hold_out
from .masks import MaskCode

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def from_arrays(name: str, splits: Sequence[Sequence[np.ndarray]], request: Request) -> Dataset:
    """`splits` holds `[images]` or `[images, targets]` for training, then perhaps for held-out examples."""
    images, targets = zip(*(_tidy(name, request, *split) for split in splits))
    *native, stored_channels = images[0].shape[1:]
    if images[-1].shape[1:] != images[0].shape[1:]:
        raise DataError(
            name, f"held-out images are {images[-1].shape[1:]}, training ones {images[0].shape[1:]}"
        )
    if request.image_size and len(native) == 3:
        raise DataError(name, "holds volumes, which --image-size cannot resize")
    size, channels = request.size_for(tuple(native)), request.channels or stored_channels
    if channels != stored_channels and stored_channels > 4:
        raise DataError(name, f"has {stored_channels} channels, which cannot be read as {channels}")
    low, high = _range(images[0])

    values = np.unique(np.concatenate([np.unique(part) for part in targets]))
    code = MaskCode.fit(name, values) if request.targets == "masks" else None
    if request.targets == "labels" and len(values) < 2:
        raise DataError(name, f"every label is {values[0]}; a classifier needs two classes or more")

    is_8_bit = high == 255 and all(part.dtype == np.uint8 for part in images)
    # Resizing and mixing colours make values between those of bytes.
    stays_8_bit = is_8_bit and size == tuple(native) and channels in (stored_channels, 3)

    def read(number: int) -> Example:
        part, row = (0, number) if number < len(images[0]) else (1, number - len(images[0]))
        image, target = images[part][row], targets[part][row]
        if not stays_8_bit:
            image = (image.astype(np.float32) - low) / (high - low)
        if channels != stored_channels:
            image = image[..., :3] if stored_channels >= 3 else np.repeat(image[..., :1], 3, axis=-1)
            image = image if channels == 3 else image @ _LUMA[:, None]
        target = code.encode(name, target) if code else np.searchsorted(values, target).astype(np.int32)
        if size != tuple(native):
            planes = [_resize(plane, size, Image.Resampling.BILINEAR) for plane in np.moveaxis(image, -1, 0)]
            image = np.stack(planes, axis=-1)
            target = _resize(target, size, Image.Resampling.NEAREST) if code else target
        return image, target

    digest = hashlib.sha256()
    for array in (*images, *targets):
        digest.update(repr(array.shape).encode())
        digest.update(np.ascontiguousarray(array).data)
    classes = code.classes if code else [str(value) for value in values] if request.targets else []
    train, held_out = hold_out(name, Split(sum(map(len, images)), read), len(images[0]))
    return Dataset(name, train, held_out, (*size, channels), classes, digest.hexdigest()[:16])


def _tidy(name: str, request: Request, images: np.ndarray, targets: np.ndarray | None = None) -> Example:
    """Checks one split, and returns images `(N, *size, C)` with labels `(N,)` or masks `(N, *size)`."""
    for kind, array in (("images", images), (request.targets, targets)):
        if array is None:
            continue
        if array.dtype.kind not in ("buifUS" if kind == "labels" else "buif"):
            raise DataError(name, f"{kind} have dtype {array.dtype}; expected real numbers")
        if array.size == 0 or array.ndim == 0:
            raise DataError(name, f"{kind} are empty: their shape is {array.shape}")
        if array.dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all():
            raise DataError(name, f"{kind} hold NaN or infinity (non-finite values)")
        if len(array) != len(images):
            raise DataError(name, f"holds {len(images)} images but {len(array)} {kind}")
    if targets is not None and request.targets == "masks":
        return _align_masks(name, images, targets)
    if images.ndim not in (3, 4):
        raise DataError(name, f"images have shape {images.shape}; expected (N, H, W) or (N, H, W, C)")
    if images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[-1] > 4:
        images = np.moveaxis(images, 1, -1)
    labels = np.zeros(len(images), np.int32) if targets is None else _labels(name, targets)
    return (images if images.ndim == 4 else images[..., None]), labels


def _labels(name: str, labels: np.ndarray) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and np.all(labels.sum(1) == 1):
        labels = labels.argmax(1)
    if labels.ndim != 1:
        raise DataError(name, f"labels have shape {labels.shape}; expected (N,), or one-hot (N, classes)")
    if labels.dtype.kind == "f" and np.any(labels % 1):
        raise DataError(name, "labels hold fractions; expected class numbers or names")
    return labels.astype(str if labels.dtype.kind in "US" else np.int64)


def _align_masks(name: str, images: np.ndarray, masks: np.ndarray) -> Example:
    """The masks' shape tells a volume from an image with channels."""
    given = f"images have shape {images.shape} and masks {masks.shape}"
    if masks.ndim > 3 and 1 in (masks.shape[-1], masks.shape[1]):
        masks = masks.squeeze(-1 if masks.shape[-1] == 1 else 1)
    if images.shape == masks.shape:
        images = images[..., None]
    elif images.shape[:-1] != masks.shape and images.shape[2:] == masks.shape[1:] and images.ndim > 2:
        images = np.moveaxis(images, 1, -1)
    if images.shape[:-1] != masks.shape or masks.ndim not in (3, 4):
        raise DataError(name, f"{given}; expected masks (N, H, W) or (N, D, H, W) of the images' size")
    return images, masks


def _range(images: np.ndarray) -> tuple[float, float]:
    """The values that become black and white."""
    low, high = float(images.min()), float(images.max())
    if low >= 0 and high <= 1:
        return 0.0, 1.0
    return (0.0, 255.0) if images.dtype == np.uint8 else (low, high if high > low else low + 1)


def _resize(plane: np.ndarray, size: Shape, method: Image.Resampling) -> np.ndarray:
    return np.asarray(Image.fromarray(plane).resize((size[1], size[0]), method))
