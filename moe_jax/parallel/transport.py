"""Moving rows between ranks, there and back.

A rank sorts its slots into an outbox, as one run of rows for each of G groups on each of R ranks.
The runs land in the receiver's inbox, wherever the dispatch format puts them.

    dense     `lax.all_to_all`. Each rank's runs are padded to `capacity` rows, and a copy on
              arrival takes them to their places, unless they are there already.
    ragged    `lax.ragged_all_to_all`. Only the runs travel, straight to their places.
"""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int, Shaped

from moe_jax.parallel import rows as row_moves
from moe_jax.parallel.layout import RankAxis, count_ranks, dispatched, notify
from moe_jax.plan import check_row_count
from moe_jax.routing.queues import line_up, queue_lengths, starts_of

Transport = Literal["dense", "ragged"]


class Inbox(NamedTuple):
    """A format's receive buffer.

    Attributes:
        rows: its length.
        groups: G, the runs that come from each rank.
        starts: gives the first row of each run [R, G], from their sizes [R, G]. If None, the
            rows stay as `lax.all_to_all` leaves them: `capacity` for each source.
    """

    rows: int
    groups: int
    starts: Callable[[Array], Array] | None


class Runs(NamedTuple):
    """Runs of rows in this rank's outbox or inbox; row r is for, or from, rank r."""

    starts: Int[Array, "R G"]
    sizes: Int[Array, "R G"]
    remote_starts: Int[Array, "R G"] | None  # The same runs in the other rank's box, if ragged.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Route:
    """One rank's part in an exchange.

    Attributes:
        slot_rows: each slot's row in the outbox, or past its end if the slot stays behind.
        landing: the inbox row of each row that a dense transport delivers, if they must move.
        onward: a second hop, whose tokens are the rows of this one's inbox.
    """

    slot_rows: Int[Array, "T k"]
    sent: Runs
    received: Runs
    landing: Int[Array, "R*capacity 1"] | None
    axis: RankAxis = dataclasses.field(metadata={"static": True})
    outbox_rows: int = dataclasses.field(metadata={"static": True})
    inbox_rows: int = dataclasses.field(metadata={"static": True})
    onward: "Route | None" = None


def plan_route(
    runs: Int[Array, "T k"], inbox: Inbox, capacity: int, axis: RankAxis, transport: Transport
) -> Route:
    """Lay out the outbox, and agree with the other ranks on where its runs land.

    `runs` is r·G + g for a slot bound for group g of rank r, and R·G for one that stays behind.
    At most `capacity` slots may be bound for one rank.
    """
    ranks = count_ranks(axis)
    count = ranks * inbox.groups
    check_row_count(max(inbox.rows, ranks * capacity))
    sizes = queue_lengths(runs.ravel(), count).reshape(ranks, inbox.groups)
    padded_starts = capacity * jnp.arange(ranks, dtype=jnp.int32)[:, None]
    slot_rows, starts = line_up(runs, count)
    starts, outbox_rows = starts.reshape(sizes.shape), min(runs.size, ranks * capacity)
    if transport == "dense":
        gaps, outbox_rows = padded_starts - starts[:, :1], ranks * capacity
        slot_rows += gaps.ravel().at[runs // inbox.groups].get(mode="clip")
        slot_rows, starts = jnp.where(runs < count, slot_rows, outbox_rows), starts + gaps
    # Or XLA may work each slot's row out anew in every thread that copies a part of it.
    slot_rows = jax.lax.optimization_barrier(slot_rows)

    incoming = notify(sizes, axis)
    inbox_starts = inbox.starts(incoming) if inbox.starts else padded_starts + starts_of(incoming)
    there = back = landing = None
    if transport == "ragged":
        there, back = notify(inbox_starts, axis), notify(starts, axis)
    elif inbox.starts:
        landing = _landing(inbox_starts, incoming, capacity, inbox.rows)
    sent, received = Runs(starts, sizes, there), Runs(inbox_starts, incoming, back)
    return Route(slot_rows, sent, received, landing, axis, outbox_rows, inbox.rows)


def plan_by_rank(
    ranks: Int[Array, "T k"], rows: int, axis: RankAxis, transport: Transport
) -> Route:
    """Each slot goes to its rank, or for rank R nowhere. An inbox has `rows` for each source."""
    return plan_route(ranks, Inbox(count_ranks(axis) * rows, 1, None), rows, axis, transport)


def plan_by_token(ranks: Int[Array, "T k"], axis: RankAxis) -> Route:
    """As `plan_by_rank`, with token t in row t of T for each rank. It takes no counting."""
    tokens, count = len(ranks), count_ranks(axis)
    slot_rows = ranks * tokens + jax.lax.broadcasted_iota(jnp.int32, ranks.shape, 0)
    starts = tokens * jnp.arange(count, dtype=jnp.int32)[:, None]
    whole, rows = Runs(starts, jnp.full_like(starts, tokens), None), count * tokens
    slot_rows = jax.lax.optimization_barrier(jnp.minimum(slot_rows, rows))
    return Route(slot_rows, whole, whole, None, axis, rows, rows)


def is_used(route: Route) -> Bool[Array, " inbox"]:
    """Which rows arrive, by a route from `plan_by_rank`. From `plan_by_token`, all do."""
    if route.onward is not None:
        return is_used(route.onward)
    places = jnp.arange(route.inbox_rows // count_ranks(route.axis), dtype=jnp.int32)
    return (places[None] < route.received.sizes).ravel()


def send_tokens(x: Shaped[Array, "T H"], route: Route) -> Shaped[Array, "inbox H"]:
    """Send each slot its token's row of x. The inbox's other rows hold anything."""
    inbox = _deliver(row_moves.spread(x, route.slot_rows, route.outbox_rows), route)
    return inbox if route.onward is None else send_tokens(inbox, route.onward)


def send_to_all(values: Shaped[Array, "T k"], route: Route) -> Shaped[Array, "inbox k"]:
    """Fill every row of a route from `plan_by_token`, whether its token travels or not."""
    return _deliver(jnp.tile(values, (count_ranks(route.axis), 1)), route)


def sum_back(
    inbox: Float[Array, "inbox H"], route: Route, *, clears: bool = True
) -> Float[Array, "T H"]:
    """The transpose of `send_tokens`: each token's rows, summed at every hop on their way back.

    Unless it `clears`, the gradient of the inbox's unused rows holds anything.
    """
    if route.onward is not None:
        inbox = sum_back(inbox, route.onward, clears=clears)
    return row_moves.sum_rows(send_back(inbox, route), route.slot_rows, clears=clears)


def send_slots(values: Shaped[Array, "T k"], route: Route) -> Shaped[Array, " inbox"]:
    """As `send_tokens`, for one value a slot."""
    slot_rows = route.slot_rows.reshape(-1, 1)
    outbox = row_moves.spread(values.reshape(-1, 1), slot_rows, route.outbox_rows)
    return _deliver(outbox, route)[:, 0]


def send_back(inbox: Shaped[Array, "inbox H"], route: Route) -> Shaped[Array, "outbox H"]:
    """Return each row to the place in the outbox that it came from."""
    if route.sent.remote_starts is not None:
        back = _ragged(inbox, route.received, route.sent.sizes, route.outbox_rows, route.axis)
    else:
        rows = inbox if route.landing is None else row_moves.sum_rows(inbox, route.landing)
        back = jax.lax.all_to_all(rows, route.axis, 0, 0, tiled=True)
    return checkpoint_name(back, "moe_combine")


def _deliver(outbox: Shaped[Array, "outbox H"], route: Route) -> Shaped[Array, "inbox H"]:
    if route.sent.remote_starts is not None:
        sizes = route.received.sizes
        return dispatched(_ragged(outbox, route.sent, sizes, route.inbox_rows, route.axis))
    arrived = dispatched(jax.lax.all_to_all(outbox, route.axis, 0, 0, tiled=True))
    if route.landing is None:
        return arrived
    return row_moves.spread(arrived, route.landing, route.inbox_rows)


def _ragged(
    box: Array, runs: Runs, incoming: Int[Array, "R G"], size: int, axis: RankAxis
) -> Array:
    """Send the `runs` of `box`, and receive runs of the sizes `incoming` into `size` rows."""
    lists = (jnp.ravel(a) for a in (runs.starts, runs.sizes, runs.remote_starts, incoming))  # type: ignore[arg-type]
    return jax.lax.ragged_all_to_all(box, row_moves.unwritten(box, size), *lists, axis_name=axis)


def _landing(
    starts: Int[Array, "R G"], sizes: Int[Array, "R G"], capacity: int, nowhere: int
) -> Int[Array, "R*capacity 1"]:
    """For each row that arrives, its place in the inbox, or `nowhere` if it is padding."""
    first = starts_of(sizes)[:, None]  # [R, 1, G]
    within = jnp.arange(capacity, dtype=jnp.int32)[None, :, None] - first  # [R, capacity, G]
    inside = (within >= 0) & (within < sizes[:, None])
    return jnp.where(inside, starts[:, None] + within, nowhere).min(-1).reshape(-1, 1)
