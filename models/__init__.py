"""Small reference models on handgrad's operators: channels last, over flat dicts of arrays."""

from . import dcgan, mobilenet, resnet, unet
from ._model import load_model
from ._weights import load_weights, save_weights

__all__ = ["dcgan", "load_model", "load_weights", "mobilenet", "resnet", "save_weights", "unet"]
