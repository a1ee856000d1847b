"""Changes that might cure a mistake, the likeliest first. `runs` shows only one that it has tried.

They use only the names that the script had at that line, and hold for any number of workers.
"""

import ast
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from hvdgluon.tools.measure.check.editing import Edit, Mend, Source, Sources
from hvdgluon.tools.measure.connection import Message

_LENGTHS = ("max_update", "niters", "iters_per_epoch")
_STRIDE = re.compile(r"[^:,]+::[^:,\d-][^:,]*")  # as in rank::size
_DEVICE = re.compile(r"\b(gpu|cpu)\(")


class _Names(NamedTuple):
    rank: str
    size: str


def of_step_size(sources: Sources, start: Message, scale: float) -> Iterator[Mend]:
    source, line = sources.at(start["call"]["at"])
    if scale not in (0.5, 2):
        return
    if start["is_module"]:
        if names := _names(start["built"]):
            values = _values_of(source, "rescale_grad")
            yield [_scaled(source, value, names.size, divide=scale > 1) for value in values]
    elif (names := _names(start["call"])) and (call := source.call_at(line, ".step", ".update")):
        for count in [*call.args, *(keyword.value for keyword in call.keywords)][:1]:
            yield [_scaled(source, count, names.size, divide=scale < 1)]


def of_second_sum(sources: Sources, at: str) -> Mend:
    source, line = sources.at(at)
    if not (call := source.call_at(line, ".step")):
        return []
    return [source.replace(call.func, source.text_of(call.func).removesuffix("step") + "update")]


def of_start(sources: Sources, start: Message) -> Iterator[Mend]:
    source, line = sources.at(start["built"]["at"])
    call, hvd = source.call_at(line, "Trainer"), start["built"]["names"].get("hvd")
    if call and call.args and hvd:
        text = f"{hvd}.broadcast_parameters({source.text_of(call.args[0])}, root_rank=0)"
        yield [source.insert_before(source.around(line, ast.stmt)[-1], text)]


def of_local_trainer(sources: Sources, start: Message) -> Iterator[Mend]:
    source, line = sources.at(start["built"]["at"])
    names = start["built"]["names"]
    if not (call := source.call_at(line, "Trainer")) or not call.args:
        return
    if "hvd" in names:
        distributed = [source.replace(call.func, f"{names['hvd']}.DistributedTrainer")]
        yield distributed
        yield from (distributed + broadcast for broadcast in of_start(sources, start))
    elif "store" in names:
        given = [keyword.value for keyword in call.keywords if keyword.arg == "kvstore"]
        last = [*call.args, *call.keywords][-1]
        store = names["store"]
        yield [
            source.replace(given[0], store) if given else source.append(last, f", kvstore={store}")
        ]
    elif "hg" in names:
        yield [source.replace(call.func, f"{names['hg']}.Trainer")]


def of_same_data(sources: Sources, place: Message) -> Iterator[Mend]:
    source, line = sources.at(place["at"])
    yield [edit for own in sources for edit in _global_ranks(own)]
    if not (names := _names(place)):
        return
    rank, size = names
    if call := source.call_at(line, "DataLoader"):
        unsharded = [keyword.value for keyword in call.keywords if keyword.arg == "shard"]
        yield [source.replace(value, "True") for value in unsharded]
        if "hg" in place["names"] and not unsharded:
            yield [source.replace(call.func, f"{place['names']['hg']}.DataLoader")]
        named = [keyword.value for keyword in call.keywords if keyword.arg == "dataset"]
        # GluonCV's RandomTransformDataLoader takes its transforms first.
        position = "Transform" in ast.unparse(call.func)
        # The stock kvstore raises at a shorter batch, which some number of workers would leave.
        has_choice = any(k.arg in ("last_batch", "batch_sampler") for k in call.keywords)
        whole_batches = []
        if "store" in place["names"] and not has_choice:
            whole_batches = [
                source.append([*call.args, *call.keywords][-1], ', last_batch="discard"')
            ]
        for dataset in named or call.args[position : position + 1]:
            own = source.operand(dataset)
            shard = f"{own}.shard({size}, {rank}).take(len({own}) // {size})"
            yield [source.replace(dataset, shard), *whole_batches]
    elif call := source.call_at(line, "NDArrayIter"):
        arrays = [*call.args[:2], *(k.value for k in call.keywords if k.arg in ("data", "label"))]
        texts = ((array, source.operand(array)) for array in arrays)
        yield [
            source.replace(a, f"{own}[{rank}::{size}][: len({own}) // {size}]") for a, own in texts
        ]


def of_uneven_epochs(sources: Sources, loop_at: str, start: Message) -> Iterator[Mend]:
    source, line = sources.at(loop_at)
    loop = next((node for node in source.around(line, ast.For) if node.lineno == line), None)
    step = sources.at(start["call"]["at"])
    call, names = step[0].call_at(step[1], ".step"), start["call"]["names"]
    if loop and call and isinstance(call.func, ast.Attribute) and "hg" in names:
        joined = f"with {ast.unparse(call.func.value)}.join():"
        yield [source.insert_before(loop, joined), *source.indent(loop)]
    yield [edit for own in sources for edit in _equal_shards(own)]


def of_same_noise(sources: Sources, start: Message, generator: str) -> Iterator[Mend]:
    source, line = sources.at(start["call"]["at"])
    module = source.imported_as({"mx": "mxnet", "np": "numpy"}[generator])
    statements = source.around(line, ast.For | ast.While) or source.around(line, ast.stmt)[-1:]
    if module and statements and (names := _names(start["call"])):
        seeding = [source.insert_before(statements[0], f"{module}.random.seed(1 + {names.rank})")]
        yield seeding
        # Equal seeds may have stood in for a broadcast.
        yield from (broadcast + seeding for broadcast in of_start(sources, start))


def of_schedule(sources: Sources, place: Message, excess: float) -> Iterator[Mend]:
    source, line = sources.at(place["at"])
    call = source.call_at(line, "Scheduler")
    if not (call and (names := _names(place)) and excess > 1):
        return
    for length in [*(k.value for k in call.keywords if k.arg in _LENGTHS), *call.args][:1]:
        own = source.operand(length)
        if "Multi" in ast.unparse(call.func):
            yield [source.replace(length, f"[step // {names.size} for step in {own}]")]
        else:
            yield [source.replace(length, f"{own} // {names.size}")]


def _names(place: Message) -> _Names | None:
    names = place["names"]
    if "hvd" in names:
        return _Names(f"{names['hvd']}.rank()", f"{names['hvd']}.size()")
    if "store" in names:
        return _Names(f"{names['store']}.rank", f"{names['store']}.num_workers")
    job = names.get("job") or ("hg" in names and f"{names['hg']}.init()")
    return _Names(f"{job}.rank", f"{job}.size") if job else None


def _scaled(source: Source, node: ast.expr, factor: str, divide: bool) -> Edit:
    """`node` times or over `factor`, which cancels where it stands already."""
    if isinstance(node, ast.BinOp):
        sides = [ast.unparse(side) for side in (node.left, node.right)]
        if divide and isinstance(node.op, ast.Mult) and factor in sides:
            return source.replace(
                node, source.text_of(node.left if sides[1] == factor else node.right)
            )
        if not divide and isinstance(node.op, ast.Div | ast.FloorDiv) and sides[1] == factor:
            return source.replace(node, source.text_of(node.left))
    if not divide and ast.unparse(node) == "1":
        return source.replace(node, factor)
    return source.replace(node, f"{source.operand(node)} {'/' if divide else '*'} {factor}")


def _values_of(source: Source, name: str) -> Iterator[Any]:
    """Of a keyword argument, or of a key in a dict."""
    for node in source.nodes:
        if isinstance(node, ast.keyword) and node.arg == name:
            yield node.value
        elif isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            yield from (value for key, value in pairs if getattr(key, "value", None) == name)


def _global_ranks(source: Source) -> Iterator[Edit]:
    """A local rank rightly chooses a device, or the rank that downloads. Those stay."""
    devices = [ast.unparse(n) for n in source.nodes if isinstance(n, ast.Call)]
    devices = [text for text in devices if _DEVICE.search(text)]
    for node in source.nodes:
        if isinstance(node, ast.Attribute) and node.attr in ("local_rank", "local_size"):
            statement = source.around(node.lineno, ast.stmt)[-1]
            targets = [ast.unparse(t) for t in getattr(statement, "targets", ())]
            is_for_device = any(target in text for target in targets for text in devices)
            is_own_line = not isinstance(statement, ast.If) and not _DEVICE.search(
                ast.unparse(statement)
            )
            if is_own_line and not is_for_device:
                whole = node.attr.removeprefix("local_")
                yield source.replace(node, f"{source.text_of(node.value)}.{whole}")


def _equal_shards(source: Source) -> Iterator[Edit]:
    for node in source.nodes:
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "shard" and node.args:
            whole, parts = source.text_of(node.func.value), source.operand(node.args[0])  # type: ignore[attr-defined]
            yield source.append(node, f".take(len({whole}) // {parts})")
        elif isinstance(node, ast.Subscript) and _STRIDE.fullmatch(ast.unparse(node.slice)):
            whole, parts = source.text_of(node.value), source.operand(node.slice.step)  # type: ignore[attr-defined]
            yield source.append(node, f"[: len({whole}) // {parts}]")
