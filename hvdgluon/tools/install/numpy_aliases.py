"""Gives NumPy back the aliases that MXNet and GluonCV use, just before MXNet is imported.

NumPy 1.24 removed them, and Python 3.12 has no older NumPy. `hvdgluon setup` copies this file
into site-packages, where every interpreter runs it at start, so it must import nothing but `sys`.
"""

import sys


class NumpyAliasRestorer:
    """An import finder that finds nothing: it only notices that MXNet is wanted."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == "mxnet":
            import numpy

            # The aliases were the built-in types themselves.
            for builtin in (bool, int, float, object):
                vars(numpy).setdefault(builtin.__name__, builtin)


def register() -> None:
    if NumpyAliasRestorer not in sys.meta_path:
        sys.meta_path.insert(0, NumpyAliasRestorer)
