"""Which form of the recommender's tables each contender can train."""

from hvdgluon.models import built_in
from hvdgluon.models.recommender import Recommender
from hvdgluon.tools.measure.contenders import Contender


def model_for(contender: Contender, name: str) -> str:
    """`name`, or the variant with the same weights that this contender's users would need."""
    model = built_in(name)
    if not isinstance(model, Recommender) or model.storage == "dense":
        return name
    storage = model.storage
    if contender.mode == "floor":
        storage = None  # it has no trainer to pull rows from
    elif contender.mode == "worker-update" or (contender.stock and contender.backend == "horovod"):
        storage = "dense"  # these cannot sum sparse gradients
    elif contender.has_stock_servers:
        # A stock server keeps a dense weight flat, and aborts when rows are pushed to it.
        storage = "row-sparse"
    return name if storage == model.storage else model.name_with(storage)
