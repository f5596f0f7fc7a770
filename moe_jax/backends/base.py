"""What the runner asks of a backend."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moe_jax.activation import Activation
from moe_jax.device import Device
from moe_jax.experts import Experts, Matrices
from moe_jax.routing.record import Routing
from moe_jax.routing.scores import Score
from moe_jax.routing.selection import Selection
from moe_jax.tiling import Tiling


class Load(NamedTuple):
    """What is known of a call on a dispatcher's inbox, where most slots name no expert.

    Attributes:
        most, usual: how many slots can name one, and how many do under balanced routing.
        clears: whether a token that has no such slot needs zeros for y and dx.
    """

    most: int
    usual: int
    clears: bool


@dataclasses.dataclass(frozen=True)
class Options:
    """The static settings of one `fused_moe` call."""

    activation: Activation
    weight_on_input: bool
    combine: bool
    load: Load | None = None  # Only for `InboxSteps`.


@dataclasses.dataclass(frozen=True)
class Problem:
    """What a backend may look at to say whether it can do a call.

    Attributes:
        dtype: of the operands.
        out_dtype: of the result.
        num_experts: E, or the groups of a grouped matmul.
        widths: the two sides of an expert's matrices: (H, I), or (K, N).
        scheme: how they are quantised, if they are.
        device: what the call is traced for.
        w2_scheme: that of w2, if it is quantised in another way than w13.
        activation_ordered: whether a matrix's groups lie scattered over its columns.
    """

    dtype: jnp.dtype
    out_dtype: jnp.dtype
    num_experts: int
    widths: tuple[int, int]
    scheme: str | None = None
    device: Device = Device("cpu", is_gpu=False)  # noqa: RUF009 (it is frozen)
    w2_scheme: str | None = None
    activation_ordered: bool = False

    @property
    def schemes(self) -> list[str]:
        return [scheme for scheme in (self.scheme, self.w2_scheme) if scheme is not None]


class Matmul(Protocol):
    def __call__(
        self,
        lhs: Float[Array, "M K"],
        rhs: Matrices,
        bounds: Int[Array, " G+1"],
        *,
        transpose_rhs: bool,
        dtype: jnp.dtype,
        precision: jax.lax.PrecisionLike,
    ) -> Float[Array, "M N"]:
        """Rows bounds[g] to bounds[g + 1] of lhs times rhs[g]; zeros in all other rows.

        Bounds never fall and lie in [0, M]. rhs is [G, K, N], or with `transpose_rhs` [G, N, K].
        A quantised rhs is transposed, and may be [G, parts, N/parts, K]. It is for the backend to
        round lhs as the scheme says. Only in one of its `dgrad_schemes` does it also come without
        `transpose_rhs`, as [G, parts, K/parts, N], and then lhs is not rounded.
        """


class WeightGradient(Protocol):
    def __call__(
        self,
        lhs: Float[Array, "M K"],
        rhs: Float[Array, "M N"],
        bounds: Int[Array, " G+1"],
        *,
        precision: jax.lax.PrecisionLike,
    ) -> Float[Array, "G K N"]:
        """For each group, its rows of lhs, transposed, times its rows of rhs."""


# The whole layer on x [T, H] and routing [T, k], with the experts `in_standard_form`.
Layer = Callable[[Array, Routing, Experts, Options], Array]


class Order(NamedTuple):
    """The n = T·k slots sorted by expert without padding, as `make_plan` sorts them."""

    row_slots: Int[Array, " n"]
    slot_rows: Int[Array, "T k"]
    bounds: Int[Array, " E+1"]
    schedule: Any  # Whatever else the backend's kernels need.

    @property
    def is_routed(self) -> Bool[Array, "T k"]:
        return self.slot_rows < self.slot_rows.size


class HiddenGradient(NamedTuple):
    """What the backward pass learns from the activation, row by row."""

    dh: Float[Array, "n parts*I"]
    dweight: Float[Array, " n"]  # Without b2's term.
    scaled: Float[Array, "n I"] | None  # The factor of dY in the gradient of w2.


class Steps(Protocol):
    """Fused kernels, from which the runner builds the forward and the backward pass.

    Rows past `order.bounds[-1]` may hold anything, going in and coming out. A `source` has
    a row for each token or for each slot, and a step gathers it into the rows' order.

    In the field's words, `up` is a grouped GEMM with the activation fused, `project` a plain one,
    `hidden_gradient` dgrad with the activation's derivative fused, and `outer` wgrad.
    """

    def sort(self, ids: Int[Array, "T k"], experts: Experts) -> Order: ...

    def up(
        self,
        source: Float[Array, "T H"],
        order: Order,
        experts: Experts,
        activation: Activation,
        input_weights: Float[Array, "T k"] | None,
        keep_hidden: bool,
    ) -> tuple[Any, Float[Array, "parts n I"] | None]:
        """The activations [n, I] and h = source·w13ᵀ + b13, in any forms that the steps take."""

    def project(
        self,
        rows: Float[Array, "n K"],
        order: Order,
        matrices: Matrices,
        bias: Float[Array, "E N"] | None,
        transpose: bool,
    ) -> Float[Array, "n N"]:
        """Each row times its expert's matrix: [K, N], or with `transpose` [N, K]."""

    def hidden_gradient(
        self,
        source: Float[Array, "_ H"],
        order: Order,
        w2: Float[Array, "E H I"],
        hidden: Float[Array, "parts n I"],
        weights: Float[Array, "T k"],
        options: Options,
        keep_scaled: bool,
    ) -> HiddenGradient:
        """Carry dY, the source, back through w2, the routing weight and the activation."""

    def outer(
        self, rows: Float[Array, "n N"], source: Float[Array, "_ H"], order: Order, transpose: bool
    ) -> Float[Array, "E N H"]:
        """For each expert, its rows transposed times its source; [E, H, N] with `transpose`."""


@runtime_checkable
class Combiner(Protocol):
    """Steps that do not leave the weighted sum to XLA."""

    def combine(
        self, answers: Float[Array, "n H"], order: Order, weights: Float[Array, "T k"] | None
    ) -> Float[Array, "T H"]:
        """The sum of the rows of each token's routed slots, times their weights if given."""


class Tuner(Protocol):
    """Steps whose tiles a caller can set."""

    def candidates(self, problem: Problem, slots: int) -> Sequence[Tiling]:
        """The settings that are worth timing for a call with T·k = `slots`."""

    def steps(self, tiling: Tiling) -> Steps:
        """Equal for equal settings. A step raises ValueError if it cannot work with them."""


class Router(Protocol):
    """Choosing and weighing each token's experts in one kernel."""

    def takes(self, num_experts: int, selection: Selection) -> bool: ...

    def __call__(
        self,
        logits: Float[Array, "T E"],
        bias: Float[Array, " E"] | None,
        selection: Selection,
        score: Score,
        renormalize: bool,
        scale: float,
    ) -> Routing:
        """What `choose` and `weigh` give, the weights times `scale`. It needs no derivative.

        The logits come in the caller's dtype, with any padding, and T is at least 1.
        """


@dataclasses.dataclass(frozen=True)
class Backend:
    """One way to compute the experts. Only `name` and `matmul` are required.

    Attributes:
        matmul: the grouped GEMM, from which the runner can build the whole layer, unfused.
        weight_gradient: the other half of `matmul`'s derivative. Leave it out if JAX can
            differentiate and batch `matmul` itself.
        layer: the whole layer as one differentiable function, preferred to the unfused path.
        steps: fused kernels, preferred to both.
        tuner: the same steps with a caller's tile settings.
        router: preferred to routing with XLA.
        schemes: the quantisation schemes that it takes.
        dgrad_schemes: those of them that its backward pass reads too. `up` must then keep h, and
            `hidden_gradient`, `project` and `matmul` take such matrices untransposed. XLA carries
            gradients through the others.
        obstacle: says why the backend cannot do a call, or gives None.
    """

    name: str
    matmul: Matmul
    _: dataclasses.KW_ONLY
    weight_gradient: WeightGradient | None = None
    layer: Layer | None = None
    steps: Steps | None = None
    tuner: Tuner | None = None
    router: Router | None = None
    schemes: tuple[str, ...] = ()
    dgrad_schemes: tuple[str, ...] = ()
    obstacle: Callable[[Problem], str | None] = lambda problem: None


def layer_precision(dtype: jnp.dtype) -> jax.lax.PrecisionLike:
    """Float32 means float32, not a GPU's tf32, unless the caller has set a default precision."""
    is_wide = dtype.itemsize >= 4 and jax.config.jax_default_matmul_precision is None
    return jax.lax.Precision.HIGHEST if is_wide else None
