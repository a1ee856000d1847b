"""Reading a trace as Perfetto does."""

import json
from itertools import pairwise


def read_trace(path):
    """Spans by process name and row name. Asserts that none would be hidden or unnamed."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    events = json.loads(path.read_text(), parse_constant=refuse)
    processes = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    rows = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert len(set(processes.values())) == len(processes)
    found = {}
    for span in sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], e["dur"])):
        found.setdefault(processes[span["pid"]], {}).setdefault(rows[span["tid"]], []).append(span)
    for process in found.values():
        for spans in process.values():
            assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(spans))
    return found
