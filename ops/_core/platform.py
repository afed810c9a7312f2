"""The one way to give an operator a method per platform."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

Method = Callable[..., Sequence[Array]]


class PerPlatform:
    """A function `(options, *arrays) -> list of arrays`, whose method is picked when it is lowered.

    While JAX traces, it does not know where the program will run. `lax.platform_dependent` would trace and
    transform every platform's method; a primitive traces one, at the end.

    It has no derivative, so call it on constants or inside `hand_derived`. `vmap` puts one more axis in
    front of every array, which a method must treat as a batch. Rules set on `primitive` change either.

    Args:
        result_types: From the options and the arrays' abstract values, those of the results.
        cpu, gpu, tpu: The methods. Any other platform gets the GPU's, which neither loops nor branches.
        sharded_cpu: In place of `cpu`, where the compiler is to split the arrays among devices.
    """

    def __init__(
        self,
        name: str,
        result_types: Callable[..., Sequence[Any]],
        *,
        cpu: Method,
        gpu: Method,
        tpu: Method,
        sharded_cpu: Method | None = None,
    ) -> None:
        self._methods = {"cpu": cpu, "gpu": gpu, "tpu": tpu, "sharded_cpu": sharded_cpu or cpu}
        self._compiled = jax.jit(self.__call__, static_argnums=0)
        self.primitive = primitive = Primitive(name)
        primitive.multiple_results = True
        primitive.def_impl(self._evaluate)
        primitive.def_abstract_eval(lambda *types, options: result_types(options, *types))
        batching.primitive_batchers[primitive] = self._batch
        mlir.register_lowering(primitive, functools.partial(self._lower, "gpu"))
        for platform in ("cpu", "tpu"):
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform=platform)

    def __call__(self, options: Hashable, *arrays: Array) -> Sequence[Array]:
        return self.primitive.bind(*arrays, options=options)

    def method(self, platform: str, local: bool) -> Method:
        return self._methods["sharded_cpu" if platform == "cpu" and not local else platform]

    def _evaluate(self, *arrays: Array, options: Hashable) -> Sequence[Array]:
        """There is no eager form but the lowering, and `jit`'s search for a NaN would come back here."""
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            results = self._compiled(options, *arrays)
        for kind, test in (("nan", jnp.isnan), ("inf", jnp.isinf)):
            if getattr(jax.config, f"jax_debug_{kind}s") and any(test(result).any() for result in results):
                raise FloatingPointError(f"invalid value ({kind}) encountered in {self.primitive.name}")
        return results

    def _batch(self, arrays: Sequence[Array], axes: Sequence[int | None], *, options: Hashable) -> Any:
        results = self(options, *jax.vmap(lambda *mapped: mapped, tuple(axes))(*arrays))
        return results, [0] * len(results)

    def _lower(self, platform: str, context: Any, *arrays: Any, options: Hashable) -> Any:
        method = functools.partial(self.method(platform, _is_local(context)), options)
        # Without their varying axes, the arrays match the constants and loop carries of a method.
        avals_in, avals_out = (
            [aval.update(manual_axis_type=jax.sharding.ManualAxisType()) for aval in avals]
            for avals in (context.avals_in, context.avals_out)
        )
        with (
            jax.default_matmul_precision(None),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            return mlir.lower_fun(method)(context.replace(avals_in=avals_in, avals_out=avals_out), *arrays)


def _is_local(context: Any) -> bool:
    """Whether each device sees its own arrays whole."""
    axes = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        return math.prod(size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes) == 1
    return getattr(axes, "num_devices", 1) == 1
