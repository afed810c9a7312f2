"""The `handgrad train` command, and the sample of Fashion-MNIST that it uses by default."""

from handgrad.models.train._data.sample import load_fashion_mnist

__all__ = ["load_fashion_mnist"]
