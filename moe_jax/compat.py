"""Every private JAX name that the package uses, and every difference between JAX versions."""

import jax
from jaxtyping import Array


def varying_axes(array: Array) -> frozenset[str]:
    """The mapped mesh axes along which `array` may differ."""
    return jax.typeof(array).mat.varying
