"""What a backend's `Steps` may do besides. The runner makes up for each that they lack."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
from jaxtyping import Array, Float, Int

from moe_jax.backends.base import HiddenGradient, Load, Options, Order, Steps
from moe_jax.experts import Matrices
from moe_jax.quant.array import QuantizedArray
from moe_jax.quant.trained import TwoWayArray


@runtime_checkable
class InPlaceSteps(Steps, Protocol):
    """Steps that take a trainer's weights as they lie. For others, the runner copies them.

    `sort` and `up` get the experts as `in_parts` gives them: in either layout, and w13 perhaps as
    a pair. `project` may get a pair too, each for half of the rows' columns. The activation may be
    any function that has a `Formula`.
    """

    def hidden_gradient(
        self,
        source: Float[Array, "_ H"],
        order: Order,
        w2: Matrices,
        hidden: Float[Array, "parts n I"],
        weights: Float[Array, "T k"],
        options: Options,
        keep_scaled: bool,
        transpose: bool = False,
    ) -> HiddenGradient:
        """With `transpose`, w2 is [E, I, H]."""

    def wgrad(
        self,
        rows: Float[Array, "n N"],
        source: Float[Array, "_ H"],
        order: Order,
        transpose: bool,
        outs: Sequence[Array | jax.ShapeDtypeStruct],
    ) -> Sequence[Array]:
        """`outer`, cut along N into equal parts, in the dtype of `outs`: the rows', or float32.

        Those are all shapes, or all arrays to which the parts are added.
        """


class Shrink(NamedTuple):
    """The arguments of a `shrink` that is left to the GEMM whose rows it reads.

    Attributes:
        adapter: the one that all rows take, or A for none. None if there is only one.
    """

    factor: Float[Array, "A E own*r K"]
    scale: float
    adapter: Int[Array, " 1"] | None


class LowRank(NamedTuple):
    """LoRA's term in a GEMM: each row's `inputs` times its expert's `factor`, transposed.

    The sum runs over all A adapters, so a row's inputs are zero for those that it does not take.
    `own` is 1 if all parts have the same inputs.
    """

    inputs: Float[Array, "n A own r"] | Shrink
    factor: Float[Array, "A E parts N r"]


@runtime_checkable
class LowRankSteps(InPlaceSteps, Protocol):
    """Steps that add LoRA to their GEMMs. For others, a call with LoRA is unfused.

    `up`, `project` and `hidden_gradient` also take `low_rank=`, a `LowRank`. Ranks are multiples of
    8, and with several adapters powers of two.
    """

    def shrink(
        self,
        source: Any,
        order: Order,
        factor: Float[Array, "A E r K"],
        scale: float,
        is_sorted: bool,
    ) -> Float[Array, "n A*r"]:
        """Each row times its expert's factor of every adapter, transposed, times `scale`.

        If the source `is_sorted`, it is the rows themselves, or what `up` gave with a `low_rank`.
        """

    def shrinks_in_gemm(
        self, order: Order, matrices: Any, factor: Float[Array, "A E own*r K"], own: int
    ) -> bool:
        """Whether `up` or `project` by these matrices takes a `Shrink`, which spares a launch."""

    def sorted_outer(
        self, rows: Float[Array, "n N"], others: Float[Array, "n H"], order: Order
    ) -> Float[Array, "E N H"]:
        """`outer` of two sets of rows."""


class Fp8Gradient(NamedTuple):
    """dh once more, as `project` takes it: in fp8, and each slot's row over that slot's size."""

    rows: Any
    sizes: Float[Array, "T k"]


@runtime_checkable
class Fp8Steps(InPlaceSteps, Protocol):
    """Steps that carry gradients in fp8. For others, fp8 training's backward pass is unfused."""

    def fp8_hidden_gradient(
        self,
        source: Float[Array, "_ H"],
        order: Order,
        w2: QuantizedArray,
        hidden: Any,
        weights: Float[Array, "T k"],
        options: Options,
        keep_scaled: bool,
    ) -> tuple[HiddenGradient, Fp8Gradient]:
        """`hidden_gradient` of the source in fp8, through w2 as `transposed` gives it."""

    def fp8_wgrad(
        self,
        rows: Float[Array, "n N"],
        source: Float[Array, "_ H"],
        order: Order,
        transpose: bool,
        outs: Sequence[Array | jax.ShapeDtypeStruct],
    ) -> Sequence[Array]:
        """`wgrad`, which rounds both operands to fp8 where that is faster."""

    def can_round(self, matrices: Float[Array, "E *parts N K"]) -> bool:
        """Whether `two_way` takes them."""

    def two_way(self, matrices: Float[Array, "E *parts N K"], scheme: str) -> TwoWayArray:
        """What `quantize` and `with_transposed` give, bit for bit."""


@runtime_checkable
class InboxSteps(Steps, Protocol):
    """Steps that read a dispatcher's inbox where it lies. For others, its rows in use are copied.

    They read nothing of a token that has no routed slot. For `fp8_block` experts, `up` also takes
    `rounded=`, the source as `QuantizedRows`.
    """

    def for_load(self, load: Load) -> Steps:
        """The same steps, with an `Order` of only n = `load.most` rows."""
