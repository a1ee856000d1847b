"""Tables with sparse gradients, of which only the touched rows travel."""

from dataclasses import dataclass

BYTES_PER_WEIGHT = 4
USUAL_ROW_WIDTH = 16
_BYTES_PER_ROW_NUMBER = 8


@dataclass(frozen=True)
class Tables:
    """All of a model's tables, taken as one."""

    parameters: int
    touched_rows: float
    """By one worker in a step."""
    row_width: float = USUAL_ROW_WIDTH
    sparse_weights: bool = False
    """The weights are `row_sparse` too, so they live on the servers where there are any."""

    def weights_touched_by(self, workers: int) -> float:
        """The worst case: workers touch different rows until there are no more."""
        return min(workers * self.touched_rows * self.row_width, self.parameters)

    def bytes_exchanged(self, workers: int, *, has_servers: bool) -> float:
        """What the tables add to the buffer that each worker hands to its engine in a step."""
        own = self.weights_touched_by(1)
        row_numbers = _BYTES_PER_ROW_NUMBER * own / self.row_width
        if self.sparse_weights and has_servers:  # both the pull and the push name the rows
            return BYTES_PER_WEIGHT * own + 2 * row_numbers
        return BYTES_PER_WEIGHT * self.weights_touched_by(workers) + workers * row_numbers
