"""What `jax.export` asks of the package: records that serialise, and a word on symbolic shapes."""

import json
from typing import Any, TypeVar

import jax

Record = TypeVar("Record")


def register_record(cls: type[Record]) -> type[Record]:
    """Make a dataclass a pytree that an exported function can take and return.

    Its static fields must be strings, numbers, None or tuples of those. The class's name is written
    into serialised functions, so it must not change.
    """
    return jax.export.register_pytree_node_serialization(
        jax.tree_util.register_dataclass(cls),
        serialized_name=f"moe_jax.{cls.__name__}",
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=lambda data: _with_tuples(json.loads(data)),
    )


def check_static_shape(name: str, shape: tuple[Any, ...]) -> None:
    """For a call whose tiles or buffers are sized by the number of tokens."""
    if any(map(jax.export.is_symbolic_dim, shape)):
        raise ValueError(
            f"{name} has the symbolic shape {shape}, but this call needs to know its size. "
            "Export it once for each batch size, and pad batches up to the next one."
        )


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
