"""Runs in every process that the tests start, to shorten its start-up.

If it can, `import mxnet` loads scikit-learn for the base class of a deprecated model, and SciPy's
statistics for quantisation and for its own tests.
"""

import sys

# What to hide, from which module, and a name that this module defines after it has tried.
_UNUSED = [
    ("sklearn", "mxnet.model", "FeedForward"),
    ("scipy.stats", "mxnet.contrib.quantization", "quantize_model"),
    ("scipy.stats", "mxnet.test_utils", "default_context"),
]


class HideFromMXNet:
    @staticmethod
    def find_spec(name, path=None, target=None):
        for hidden, importer, later_name in _UNUSED:
            module = sys.modules.get(importer) if name == hidden else None
            if module is not None and not hasattr(module, later_name):
                raise ImportError(name)


sys.meta_path.insert(0, HideFromMXNet)
