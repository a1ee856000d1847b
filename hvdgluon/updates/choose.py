"""Which way a trainer's gradients go."""

from hvdgluon.gradients.layout import Layout, allocate
from hvdgluon.gradients.local import LocalGradients
from hvdgluon.gradients.reducers import Alone, EngineReducer
from hvdgluon.trainers.options import Options
from hvdgluon.updates.on_servers import WholeTensorPath
from hvdgluon.updates.on_workers import WorkerPath
from hvdgluon.updates.path import Path, Training


def open_path(training: Training, options: Options, layout: Layout) -> Path:
    """All ranks call it together, and all choose alike."""
    group = training.group
    local = LocalGradients(training.parameters, layout, allocate(layout.length))
    client = group.backend.servers("update_on_kvstore=True") if options.update_on_kvstore else None
    if client is not None:
        return WholeTensorPath(training, local, client)
    if group.size == 1:
        return WorkerPath(training, local, Alone(local))
    return WorkerPath(training, local, EngineReducer(group, local, training.stats))
