"""Loading the optional packages, or saying what is wrong with them."""

import functools
import importlib

import jax

_INSTALL = '`pip install ".[triton]"` in a clone'


@functools.cache
def trouble() -> str | None:
    """Why Triton kernels cannot be called, or None once Triton and jax-triton are imported."""
    if not (0, 11) <= jax.__version_info__ < (0, 12):
        return (
            f"jax-triton works with jax 0.11 only, not {jax.__version__} "
            f"(on Python 3.12 or newer, {_INSTALL} installs both)"
        )
    try:
        # jax-triton imports a constant that is new in Triton 3.7, and without it silently
        # drops its NVIDIA support. No kernel of ours depends on the value.
        driver = importlib.import_module("triton.backends.nvidia.driver")
        vars(driver).setdefault("TMA_TF32", 11)
        import jax_triton
        import triton
    except (ImportError, AttributeError) as error:
        return f"its extra is missing or broken ({error}; {_INSTALL} installs it)"
    release = tuple(int(part) for part in triton.__version__.split(".")[:2])
    if jax_triton.__version_info__ < (0, 4, 1) or not (3, 6) <= release <= (3, 8):
        return (
            f"it needs jax-triton 0.4.1 or newer and triton 3.6 to 3.8, not "
            f"{jax_triton.__version__} and {triton.__version__} ({_INSTALL} installs them)"
        )
    if not hasattr(jax_triton.triton_lib.cb, "ptx_get_version"):
        return (
            f"jax-triton was imported first, and by itself does not support triton "
            f"{triton.__version__} ({_INSTALL} installs one that it does)"
        )
    return None
