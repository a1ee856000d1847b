"""Shortens the start of the many hundred processes in the tests of `check` and `compare`.

All other tests, and the README's runs of those two commands, import MXNet as users do.

If it can, `import mxnet` loads SciPy and requests for features that no test uses. It also
generates and compiles a function for each of 2,500 operators, which here happens at the function's
first call. What the import makes lives until the end, so the garbage collector leaves it out.
"""

import functools
import gc
import importlib.machinery
import importlib.util
import sys
import types

# What to hide, from which module, and a name that this module defines after it has tried.
_UNUSED = [
    ("scipy.stats", "mxnet.contrib.quantization", "quantize_model"),
    ("scipy.stats", "mxnet.test_utils", "default_context"),
    ("scipy.sparse", "mxnet.ndarray.sparse", "csr_matrix"),
    ("scipy.sparse", "mxnet.ndarray.utils", "array"),
    ("requests", "mxnet.test_utils", "default_context"),
]
_LAST_IMPORT = "mxnet.tvmop"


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
        if name == _LAST_IMPORT:
            gc.freeze()
            gc.enable()
        if name == "mxnet.ndarray":
            gc.disable()
            base = sys.modules["mxnet.base"]
            base._init_op_module = _with_lazy_functions(base._init_op_module)
            base._init_np_op_module = _with_lazy_functions(base._init_np_op_module)
        for hidden, importer, later_name in _UNUSED:
            module = sys.modules.get(importer) if name == hidden else None
            if module is not None and not hasattr(module, later_name):
                raise ImportError(name)
        if name == "requests" and "mxnet.gluon.utils" in sys.modules:  # only downloads need it
            spec = importlib.machinery.PathFinder.find_spec(name)
            spec.loader = importlib.util.LazyLoader(spec.loader)
            return spec
        return None


sys.meta_path.insert(0, SpeedUpMXNet)
