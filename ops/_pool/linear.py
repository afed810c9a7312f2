"""Functions of a `Map` whose methods JAX does not look into."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from .._core.platform import Method, PerPlatform
from .runs import Map


def per_platform(name: str, **methods: Callable[..., Array]) -> PerPlatform:
    """From methods `(map, array, *constants) -> array`."""

    def listed(method: Callable[..., Array]) -> Method:
        def results(map: Map, array: Array, *constants: Array) -> list[Array]:
            if 0 in array.shape:
                return [jnp.zeros(map.result_shape(array.shape), array.dtype)]
            return [method(map, array, *constants)]

        return results

    return PerPlatform(
        name,
        lambda map, array, *_: [array.update(shape=map.result_shape(array.shape), weak_type=False)],
        **{platform: listed(method) for platform, method in methods.items()},
    )


def linear_map(name: str, **methods: Callable[..., Array]) -> Callable[..., Array]:
    """For methods that are linear in the array. Derivatives and transposes run on those methods too."""
    function = per_platform(name, **methods)

    def jvp(arrays: Sequence[Array], tangents: Sequence[Any], *, options: Map) -> Any:
        return function(options, *arrays), function(options, tangents[0], *arrays[1:])

    def transpose(cotangents: Sequence[Any], _: Any, *constants: Array, options: Map) -> list[Array | None]:
        cotangent = ad.instantiate_zeros(cotangents[0])
        return [*function(options.transpose(), cotangent, *constants), *[None] * len(constants)]

    ad.primitive_jvps[function.primitive], ad.primitive_transposes[function.primitive] = jvp, transpose
    return lambda map, *arrays: function(map, *arrays)[0]
