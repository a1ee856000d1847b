"""From what the ranks saw to findings. Each names its line, and says what to write there."""

import ast
import math
import statistics
from collections.abc import Iterator, Sequence

from hvdgluon.tools.measure.check import step_size
from hvdgluon.tools.measure.check.outcome import Finding, Outcome
from hvdgluon.tools.measure.check.step_size import Batches, Run, StepSize
from hvdgluon.tools.measure.script.job import Message, Watched
from hvdgluon.tools.measure.script.protocol import About

_USUAL_NAMES = {
    "horovod": ("hvd.rank()", "hvd.size()"),
    "kvstore": ("store.rank", "store.num_workers"),
    "hvdgluon": ("hg.init().rank", "hg.init().size"),
}


def judge(alone: Watched, together: Watched, about: About, workers: int | None) -> Outcome:
    return _Judge(alone, together, about, workers).outcome


class _Judge:
    def __init__(
        self, alone: Watched, together: Watched, about: About, workers: int | None
    ) -> None:
        self._alone, self._together, self._about, self._workers = alone, together, about, workers
        self._updates = list(zip(*together.of_kind("update"), strict=False))
        starts = list(zip(*together.of_kind("start"), strict=False))
        names: tuple[str, str] | None = starts[0][0]["names"] if starts else None
        self._rank, self._size = names or _USUAL_NAMES[about.written_for or "hvdgluon"]
        self.outcome = Outcome()
        findings: list[Finding] = []
        for ranks in starts:
            steps = _steps(together, ranks[0]["trainer"])
            findings += self._judge_step_size(ranks[0], steps)
            findings += self._compare_replicas(ranks, steps)
            findings += self._find_ignored_settings(ranks[0], steps)
        if starts and self._updates:
            findings += self._compare_untrained(starts[0][0])
            findings += self._compare_inputs(starts[0][0])
        self.outcome.findings = list(dict.fromkeys(findings))
        self.outcome.notes = list(dict.fromkeys(self.outcome.notes))

    def _judge_step_size(self, start: Message, steps: Run) -> Iterator[Finding]:
        alone = _steps(self._alone, start["trainer"])
        if not (alone and steps and self._updates):
            return
        size = step_size.measure(alone, steps, self._batches())
        outcome, call = self.outcome, start["call"]
        if not StepSize(outcome.step_scale).is_wrong:
            outcome.step_scale = size.scale or outcome.step_scale
        counts = " and ".join(f"{step['count']:g}" for step in steps[0])
        samples = " and ".join(f"{update['samples']:g}" for update in self._updates[0])
        seen = (
            f"Alone, step() got {alone[0][0]['count']:g} for {self._batches().samples:g} samples. "
            f"At two ranks it got {counts}, for {samples}."
        )
        if size.is_wrong and size.scale:
            cause = step_size.explain(size, alone[0][0], steps[0][0], start, self._workers)
            cure = "" if "rescale_grad" in cause else f"\n{self._corrected_step(call, size.scale)}"
            yield Finding("step-size", f"{call['at']}: {cause} {seen}{cure}")
        else:
            verdict = "Cannot tell whether step() is right." if size.scale is None else ""
            outcome.notes.append(
                " ".join(filter(None, [f"{call['at']}:", verdict, size.remark, seen]))
            )

    def _batches(self) -> Batches:
        def values(update: Message) -> int:
            return sum(math.prod(call["shape"]) for call in update["calls"])

        own = self._alone.of_kind("update")[0]
        alone = statistics.median(map(values, own))
        together = statistics.median(sum(map(values, ranks)) for ranks in self._updates)
        axes = own[0]["calls"][0]["shape"][:2] if own[0]["calls"] else []
        return Batches(
            together / alone if alone and together else 2, own[0]["samples"], axes or [1]
        )

    def _corrected_step(self, call: Message, scale: float) -> str:
        if not call.get("arguments"):
            return (
                "A library calls step() for the script. Give it a hvdgluon.Trainer, whose step() "
                "takes each worker's own count."
            )
        function, (given, *rest) = call["function"], call["arguments"]
        keyword, given = (
            ("batch_size=", given[11:]) if given.startswith("batch_size=") else ("", given)
        )
        power = round(math.log2(scale))
        factor = self._size if abs(power) == 1 else f"{self._size} ** {abs(power)}"
        right = _multiplied(given, factor, divide=power < 0)
        return _change(function, [keyword + given, *rest], function, [keyword + right, *rest])

    def _compare_replicas(self, starts: Sequence[Message], steps: Run) -> Iterator[Finding]:
        start = starts[0]
        if name := _first_difference(starts):
            yield self._differ_at_start(start, name)
            return
        for number, ranks in enumerate(steps, 1):
            if ranks[0]["convention"] != "asynchronous" and (name := _first_difference(ranks)):
                place = start["built" if ranks[0]["convention"] == "local" else "call"]["at"]
                yield Finding(
                    "replicas-differ",
                    f"{place}: After update {number}, the ranks hold different values of {name}, "
                    f"so they no longer train one model. {self._why_apart(start, ranks)}",
                )
                return

    def _compare_untrained(self, start: Message) -> Iterator[Finding]:
        ranks = [messages[0] for messages in self._together.of_kind("untrained") if messages]
        if len(ranks) > 1 and (name := _first_difference(ranks)):
            yield self._differ_at_start(start, name)

    def _differ_at_start(self, start: Message, name: str) -> Finding:
        module = "hvd" if self._about.written_for == "horovod" else "hg"
        return Finding(
            "replicas-differ",
            f"{start['built']['at']}: The ranks start with different values of {name}, so they do "
            "not train one model. Once the net has its weights, add:\n"
            f"    {module}.broadcast_parameters(net.collect_params(), root_rank=0)",
        )

    def _why_apart(self, start: Message, ranks: Sequence[Message]) -> str:
        counts, rates = ([step[field] for step in ranks] for field in ("count", "rate"))
        built = start["built"]
        function, arguments = built.get("function", "Trainer"), built.get("arguments", ["..."])
        if ranks[0]["convention"] == "local":
            if self._about.written_for == "kvstore":
                kept = [text for text in arguments if not text.startswith("kvstore=")]
                right = function, [*kept, f"kvstore={self._size.partition('.')[0]}"]
            else:
                is_horovod = self._about.written_for == "horovod"
                right = "hvd.DistributedTrainer" if is_horovod else "hg.Trainer", arguments
            return f"This trainer does not communicate.\n{_change(function, arguments, *right)}"
        if rates[0] != rates[1]:
            return f"Their learning rates are {rates[0]:g} and {rates[1]:g}. Set it on every rank."
        if counts[0] != counts[1] and self._about.written_for != "hvdgluon":
            return (
                f"They passed step() {counts[0]:g} and {counts[1]:g}, and each divided the sum by "
                "its own. Pass the mean over the ranks, or launch with `hvdgluon run --drop-in`."
            )
        return "Make each change to the weights or the optimizer's state on every rank."

    def _find_ignored_settings(self, start: Message, steps: Run) -> Iterator[Finding]:
        ignored: dict[tuple[str, str], str] = {}
        for item in (item for ranks in steps for step in ranks for item in step["ignored"]):
            ignored.setdefault((item["at"], item["setting"]), item["what"])
        built = start["built"]
        function, arguments = built.get("function", "Trainer"), built.get("arguments", ["..."])
        cure = f"Launch with `hvdgluon run --drop-in`, or change {built['at']}.\n" + _change(
            function, arguments, "hg.KVStoreTrainer", arguments
        )
        for (at, _), what in ignored.items():
            yield Finding(
                "ignored-setting",
                f"{at}: The stock kvstore ignores {what}. Its servers get one copy of the "
                f"optimizer, at the first step, without the parameters' multipliers. {cure}",
            )
        seen = {at for at, _ in ignored} | {steps[0][0]["rate_set_at"]} if steps else set()
        unseen = [at for at in self._about.rate_changes if at not in seen]
        if unseen and steps and steps[0][0]["on_stock_servers"]:
            self.outcome.notes.append(
                f"{', '.join(unseen)}: set_learning_rate changed nothing in the {len(steps)} "
                "updates that were watched. If it does later, the stock kvstore will ignore it."
            )

    def _compare_inputs(self, start: Message) -> Iterator[Finding]:
        updates = self._updates
        slots = list(
            zip(*(zip(a["calls"], b["calls"], strict=False) for a, b in updates), strict=False)
        )
        same = [slot for slot in slots if all(a["digest"] == b["digest"] for a, b in slot)]
        # The first update's draws include the initial weights, and perhaps the data set.
        draws = [_equal_draws(*ranks) for ranks in updates[1:]]
        noise = next(filter(None, draws), []) if 2 * sum(map(bool, draws)) > len(draws) else []
        drawn_shapes = [draw["shape"] for draw in noise]
        steps = _steps(self._together, start["trainer"])
        equal_losses = all(one["loss"] == other["loss"] for one, other in steps)
        data = [
            slot[0][0]
            for slot in same
            if not slot[0][0]["is_output"]
            and (slot[0][0]["shape"] not in drawn_shapes or len(same) == len(slots) == 1)
            # An input that never changes may be a constant, such as a graph's features.
            and (len({a["digest"] for a, _ in slot}) > 1 or equal_losses)
        ]
        if data or (not slots and equal_losses) or _load_equal_batches(*updates[-1]):
            yield self._same_data(data[0] if data else {"at": start["call"]["at"]})
            noise = [draw for draw in noise if not data or draw["shape"] != data[0]["shape"]]
        seeded = updates[-1][0]["seeded"]
        if noise:
            yield self._same_noise("random numbers here", noise[0], noise[0]["generator"], seeded)
        elif all(
            a["generator"] is not None and a["generator"] == b["generator"] for a, b in updates
        ):
            place = slots[0][0][0] if slots else start["call"]
            yield self._same_noise("dropout masks or other noise in this net", place, "mx", seeded)

    def _same_data(self, call: Message) -> Finding:
        loader = self._updates[0][0]["loader"] or call
        text = (
            f"{loader['at']}: Both ranks read the same data in all {len(self._updates)} updates, "
            "so more workers only repeat the work of one. Give each rank its own share"
        )
        if not loader.get("arguments"):
            return Finding("same-data", f"{text}, such as:\n    data[{self._rank}::{self._size}]")
        function, (dataset, *rest) = loader["function"], loader["arguments"]
        if self._about.written_for == "hvdgluon":
            right = "hg.DataLoader", [dataset, *(a for a in rest if not a.startswith("shard="))]
        else:
            right = function, [f"{dataset}.shard({self._size}, {self._rank})", *rest]
        return Finding("same-data", f"{text}.\n{_change(function, [dataset, *rest], *right)}")

    def _same_noise(self, what: str, place: Message, generator: str, seeded: Message) -> Finding:
        text = f"{place['at']}: Both ranks draw the same {what}, which one process would not do."
        seed = seeded.get(generator)
        if seed and seed["arguments"] and self._about.written_for != "hvdgluon":
            function, (given, *rest) = seed["function"], seed["arguments"]
            change = _change(function, [given, *rest], function, [f"{given} + {self._rank}", *rest])
            return Finding("same-noise", f"{text} They get one seed at {seed['at']}.\n{change}")
        return Finding(
            "same-noise",
            f"{text} Their generators are in one state. Before the training loop, add:\n"
            f"    {generator}.random.seed(1 + {self._rank})",
        )


def _steps(watched: Watched, trainer: int) -> Run:
    own = ([m for m in messages if m["trainer"] == trainer] for messages in watched.of_kind("step"))
    return list(zip(*own, strict=False))


def _first_difference(ranks: Sequence[Message]) -> str | None:
    pairs = zip(ranks[0]["weights"], ranks[1]["weights"], strict=False)
    return next((name for (name, own), (_, other) in pairs if own != other), None)


def _load_equal_batches(one: Message, other: Message) -> bool:
    """A script that loads each global batch on all ranks, and takes its own part, does not."""
    if not (one["loader"] and other["loader"] and one["calls"]):
        return False
    pairs = list(zip(one["loader"]["batches"], other["loader"]["batches"], strict=False))
    return (
        all(a == b for a, b in pairs)
        and len({first for (_, first), _ in pairs}) > 2
        and pairs[0][0][0] == one["calls"][0]["shape"][0]
    )


def _equal_draws(one: Message, other: Message) -> list[Message]:
    theirs = {draw["digest"] for draw in other["draws"]}
    return [draw for draw in one["draws"] if draw["digest"] in theirs]


def _change(function: str, arguments: Sequence[str], other: str, others: Sequence[str]) -> str:
    return f"  - {function}({', '.join(arguments)})\n  + {other}({', '.join(others)})"


def _multiplied(expression: str, factor: str, divide: bool) -> str:
    """The source of `expression` times or over `factor`, which cancels where it stands already."""
    try:
        node = ast.parse(expression, mode="eval").body
    except SyntaxError:  # such as *arguments
        node = ast.Name("n")
    if isinstance(node, ast.BinOp):
        left, right = ast.unparse(node.left), ast.unparse(node.right)
        if divide and isinstance(node.op, ast.Mult) and factor in (left, right):
            return left if right == factor else right
        if not divide and isinstance(node.op, ast.Div | ast.FloorDiv) and right == factor:
            return left
    if not divide and expression == "1":
        return factor
    other = ast.parse(factor, mode="eval").body
    return ast.unparse(ast.BinOp(node, ast.Div() if divide else ast.Mult(), other))
