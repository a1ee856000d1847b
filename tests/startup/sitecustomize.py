"""Runs in every process that the tests start, to shorten its start-up.

If it can, `import mxnet` loads scikit-learn for the base class of a deprecated model, and SciPy's
statistics for quantisation and for its own tests. It also generates and compiles a function for
each of 2,500 operators, which here happens at the function's first call.
"""

import functools
import sys
import types

# What to hide, from which module, and a name that this module defines after it has tried.
_UNUSED = [
    ("sklearn", "mxnet.model", "FeedForward"),
    ("scipy.stats", "mxnet.contrib.quantization", "quantize_model"),
    ("scipy.stats", "mxnet.test_utils", "default_context"),
]


def _on_first_call(make, handle, operator, name):
    made = functools.cache(lambda: make(handle, operator, name))

    def function(*args, **options):
        return made()(*args, **options)

    # With MXNet's globals, `hvdgluon check` does not take its frame for the user's.
    own = types.FunctionType(function.__code__, make.__globals__, name, None, function.__closure__)
    own.__doc__ = ""
    return own


def _with_lazy_functions(fill_module):
    def lazy(argument):
        return functools.partial(_on_first_call, argument) if callable(argument) else argument

    return lambda *args, **options: fill_module(
        *map(lazy, args), **{name: lazy(value) for name, value in options.items()}
    )


class SpeedUpMXNet:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "mxnet.ndarray":
            base = sys.modules["mxnet.base"]
            base._init_op_module = _with_lazy_functions(base._init_op_module)
            base._init_np_op_module = _with_lazy_functions(base._init_np_op_module)
        for hidden, importer, later_name in _UNUSED:
            module = sys.modules.get(importer) if name == hidden else None
            if module is not None and not hasattr(module, later_name):
                raise ImportError(name)


sys.meta_path.insert(0, SpeedUpMXNet)
