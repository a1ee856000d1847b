"""Random numbers that differ between the ranks, and repeat after a resume."""

from typing import Any

import mxnet as mx

from hvdgluon.tensors.randomness import DETECTOR, derive_seed, seed_generators


class NoiseSeeds:
    """Seeds MXNet's generators after a step, from this rank's seed, the step and the rank.

    A run can be resumed exactly only at a step that seeds. Seeding takes about a millisecond, so
    it happens at steps 1, 2, 4, 8 and so on until the script is seen to draw, and then at all.
    """

    def __init__(self, rank: int, parameter: mx.gluon.Parameter) -> None:
        """The script is taken to draw on the device of `parameter`."""
        self.rank = rank
        self.batches = 0
        """The calls of step() so far, in this run and in those that it resumes."""
        self._parameter = parameter
        self._seed: int | None = None
        self._script_draws = False
        self._detections = 0

    def advance(self) -> None:
        self.batches += 1
        if self._seed is None:
            self._seed, self._detections = DETECTOR.look(), DETECTOR.detections
        elif not self._script_draws:
            if not self._is_power_of_two():
                return
            DETECTOR.look()
            self._script_draws = DETECTOR.detections > self._detections
        self._reseed()

    def state_dict(self) -> dict[str, Any]:
        self._repeat_last_seeding()  # saving has drawn a seed
        return {"seed": self._seed, "script_draws": self._script_draws}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seed, self._script_draws = state["seed"], state["script_draws"]
        self._detections = DETECTOR.detections
        self._repeat_last_seeding()

    def _repeat_last_seeding(self) -> None:
        if self._seed is not None and (self._script_draws or self._is_power_of_two()):
            self._reseed()

    def _is_power_of_two(self) -> bool:
        return self.batches.bit_count() == 1

    def _reseed(self) -> None:
        assert self._seed is not None
        seed = derive_seed(self._seed, self.batches, self.rank)
        ctx = self._parameter.list_ctx()[0]  # a resumed rank may have another device id
        if self._script_draws:
            seed_generators(seed, ctx)
        else:
            DETECTOR.seed(seed, ctx)


class UntouchedNoise(NoiseSeeds):
    """For a stock script, which may rely on equal numbers on all ranks."""

    def advance(self) -> None:
        self.batches += 1
