"""Runs in every process that the tests start, and saves a second in each.

`import mxnet` loads all of scikit-learn, if it can, for the base class of a deprecated model.
"""

import sys


class HideScikitLearnFromMXNet:
    @staticmethod
    def find_spec(name, path=None, target=None):
        model = sys.modules.get("mxnet.model")
        if name == "sklearn" and model is not None and not hasattr(model, "FeedForward"):
            raise ImportError(name)


sys.meta_path.insert(0, HideScikitLearnFromMXNet)
