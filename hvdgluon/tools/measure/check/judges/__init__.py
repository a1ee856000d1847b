"""From the evidence of a run at one rank and of a run at two to a `Verdict`."""

from hvdgluon.tools.measure.check.evidence import Evidence
from hvdgluon.tools.measure.check.judges import noise, replicas, schedules, shards, step_size
from hvdgluon.tools.measure.check.judges.verdict import Verdict


def judge(alone: Evidence, held: Evidence, together: Evidence, workers: int | None) -> Verdict:
    """`held` is the run at two ranks that held its weights. Usually it is also `together`."""
    verdict = Verdict(together)
    if not together.starts or not together.updates:
        return verdict
    shards.judge_epoch_lengths(together, verdict)
    own_weights = replicas.judge(together, verdict)
    replicas.find_ignored_settings(together, verdict)
    for start in held.starts:
        step_size.judge(alone, held, start, own_weights, workers, verdict)
    if own_weights:
        verdict.leave("same-data", "The ranks' data: parts of one model may need the same samples.")
    else:
        noise.judge(together, shards.judge_samples(alone, together, verdict), verdict)
    schedules.judge(alone, together, verdict)
    return verdict
