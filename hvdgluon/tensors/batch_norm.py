"""What the compiled batch norm of `batch_norm.c` knows of the job."""

import ctypes

LAYER_MARKS, NOT_POSTED = 1 << 12, -1
_Number, _Address = ctypes.c_int64, ctypes.c_void_p

Sum = ctypes.CFUNCTYPE(_Number, _Number, ctypes.POINTER(ctypes.c_float), *[_Number] * 3)
"""Takes the layer, the values, their number, the ranks that forward met, and the posts that are
missing from a barrier that C has begun. Returns the ranks that took part."""
ChooseMoments = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_double), _Number)
"""May overwrite a batch's own means and variances, which then stand in for the running ones."""


class Meeting(ctypes.Structure):
    _fields_ = (
        ("rank", _Number),
        ("size", _Number),
        ("is_direct", _Number),  # whether C may use the shared memory
        ("spins", _Number),
        ("page_length", _Number),
        ("passes", _Number),  # those that exist, and so may be queued
        ("background_jobs", _Address),
        ("lines", _Address),
        ("headers", _Address),
        ("pages", _Address),
        ("sum", Sum),
        ("choose_moments", ChooseMoments),
        ("header", ctypes.c_uint8 * 64),
        ("all_took_part", ctypes.c_uint8 * LAYER_MARKS),  # by layer, in a sum without Python
    )


MEETING = Meeting()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(MEETING))  # MXNet frees some passes after Python ends
