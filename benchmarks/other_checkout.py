"""Enters another checkout's default trainer in `hvdgluon bench`, to compare two versions in turns.

    hvdgluon bench --contenders hvdgluon --baseline other \\
        --external "other=python benchmarks/other_checkout.py FOLDER"

That checkout's own `bench` must know the model.
"""

import os
import sys
from dataclasses import replace

if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    os.environ["HVDGLUON_SHARED_MEMORY"] = "1"
    from hvdgluon.tools.measure.bench import worker
    from hvdgluon.tools.measure.contenders import CONTENDERS

    default = CONTENDERS["hvdgluon-shared"]
    worker.Contender = lambda workers, **_: replace(default, workers=workers)
    worker.serve()
