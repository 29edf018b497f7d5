"""What the function of an `all_reduce_update` is given."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(slots=True, eq=False)
class Piece:
    """Some of the elements that this rank owns, as flat arrays."""

    gradients: "NDArray[Any]"
    """Their reduced gradients."""
    weights: "NDArray[Any]"
    """Their weights, for the function to change or replace."""
    range: slice
    """Their place in the whole arrays, flattened."""
    range_in_shard: slice
    """Their place in this rank's shard, and so in any state that is kept for that alone."""
