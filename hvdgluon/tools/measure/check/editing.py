"""Small changes to the user's source files, which keep every other byte."""

import ast
import codecs
import difflib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple


class Edit(NamedTuple):
    path: str
    start: int
    stop: int
    text: str


Mend = list[Edit]


class Source:
    """One file. Its texts have a character for each byte, because `ast` counts bytes."""

    def __init__(self, path: str, text: str) -> None:
        self.path, self._text = path, text
        data = text.encode("latin-1")
        self._line_starts = [0, *accumulate(map(len, data.splitlines(keepends=True)))]
        self._line_starts[0] = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self.nodes: list[Any] = []
        """Each comes before those inside it."""
        with suppress(SyntaxError, ValueError):
            self.nodes = [node for node in ast.walk(ast.parse(data)) if hasattr(node, "lineno")]

    def around(self, line: int, kind: Any) -> list[Any]:
        """The nodes of that kind that span the line, from the outermost in."""
        return [n for n in self.nodes if isinstance(n, kind) and n.lineno <= line <= n.end_lineno]

    def call_at(self, line: int, *endings: str) -> ast.Call | None:
        calls = self.around(line, ast.Call)
        return next((call for call in calls if ast.unparse(call.func).endswith(endings)), None)

    def text_of(self, node: ast.AST) -> str:
        return self._text[slice(*self._span(node))]

    def operand(self, node: ast.expr) -> str:
        """Its text, in brackets if an operator or an attribute would bind more tightly."""
        is_atom = isinstance(
            node, ast.Name | ast.Attribute | ast.Call | ast.Subscript | ast.Constant
        )
        return self.text_of(node) if is_atom else f"({self.text_of(node)})"

    def replace(self, node: ast.AST, text: str) -> Edit:
        return Edit(self.path, *self._span(node), text)

    def append(self, node: ast.AST, text: str) -> Edit:
        end = self._span(node)[1]
        return Edit(self.path, end, end, text)

    def insert_before(self, statement: ast.stmt, line: str) -> Edit:
        start = self._line_starts[statement.lineno - 1]
        return Edit(self.path, start, start, f"{self.indentation(statement)}{line}{self._newline}")

    def indent(self, statement: ast.stmt) -> list[Edit]:
        unit = "\t" if "\n\t" in self._text else "    "
        starts = self._line_starts[statement.lineno - 1 : statement.end_lineno]
        return [Edit(self.path, at, at, unit) for at in starts if self._text[at] not in "\r\n"]

    def indentation(self, statement: ast.stmt) -> str:
        line = self._text[self._line_starts[statement.lineno - 1] : self._span(statement)[0] + 1]
        return line[: len(line) - len(line.lstrip())]

    def imported_as(self, module: str) -> str | None:
        aliases = (a for node in self.nodes if isinstance(node, ast.Import) for a in node.names)
        return next((alias.asname or alias.name for alias in aliases if alias.name == module), None)

    def _span(self, node: Any) -> tuple[int, int]:
        starts = self._line_starts
        return starts[node.lineno - 1] + node.col_offset, starts[
            node.end_lineno - 1
        ] + node.end_col_offset


class Sources:
    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files

    def __iter__(self) -> Iterator[Source]:
        return (Source(path, text) for path, text in self._files.items())

    def at(self, place: str) -> tuple[Source, int]:
        """For `train.py:12`. A file that is not the user's counts as empty."""
        path, _, line = place.rpartition(":")
        return Source(path, self._files.get(path, "")), int(line) if line.isdecimal() else 0

    def edited(self, edits: Iterable[Edit]) -> dict[str, str]:
        """The files that change. Of two edits that overlap, the later one is dropped."""
        files: dict[str, str] = {}
        done: dict[str, int] = {}
        for path, start, stop, text in sorted(dict.fromkeys(edits), key=lambda edit: edit[:3]):
            if start >= done.get(path, 0):
                files[path] = (
                    files.get(path, "") + self._files[path][done.get(path, 0) : start] + text
                )
                done[path] = stop
        return {path: text + self._files[path][done[path] :] for path, text in files.items()}

    def diff(self, edits: Iterable[Edit]) -> str:
        """For `patch -p1` and `git apply`."""
        lines = []
        for path, text in self.edited(edits).items():
            name = path.encode(errors="surrogateescape").decode("latin-1")
            old, new = (f"{side}/{name}" + "\t" * (" " in name) for side in "ab")
            for line in difflib.unified_diff(_lines(self._files[path]), _lines(text), old, new):
                lines.append(
                    line if line[-1] == "\n" else f"{line}\n\\ No newline at end of file\n"
                )
        return "".join(lines)

    def changed_lines(self, edits: Iterable[Edit]) -> str:
        """For the user to read."""
        lines = self.diff(edits).encode("latin-1").decode(errors="replace").splitlines()
        changed = (
            line for line in lines if line[:1] in ("+", "-") and line[:3] not in ("+++", "---")
        )
        return "\n".join(f"  {line[0]} {line[1:].strip()}" for line in changed)


def _lines(text: str) -> list[str]:
    *whole, rest = text.split("\n")
    return [f"{line}\n" for line in whole] + [rest] * bool(rest)
