"""The sample of Fashion-MNIST that the command uses by default. This package only forwards to `cli`."""

from ...cli.data.sample import load_fashion_mnist

__all__ = ["load_fashion_mnist"]
