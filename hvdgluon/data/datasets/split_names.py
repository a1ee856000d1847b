"""Which split the name of a folder, a file or an array stands for."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hvdgluon.errors import UsageError

TRAIN, VALIDATION, TEST = "training", "validation", "test"

# The first split wins in a name that has two, such as train_val.
_SPELLINGS = {
    TRAIN: "training|train|trn",
    TEST: "testing|tests|test|tst|evaluation|evaluate|eval|holdout|heldout",
    VALIDATION: "validation|validating|validate|valid|val|development|devel|dev",
}
_FILLERS = ("set", "sets", "dataset", "split")
# Only these may touch a split's name without a separator, so that "strain" is no split.
_AFFIX = "|".join(
    (
        *_FILLERS,
        "seg|val|data|x|y|images?|imgs?|inputs?|features|labels?|targets?|tokens|ids|pixels",
    )
)


@dataclass(frozen=True)
class SplitName:
    name: str
    split: str | None
    rest: tuple[str, ...]
    """The name's other words, in lower case: ("seg",) for seg_train."""

    def goes_with(self, other: "SplitName") -> bool:
        """train_480_q95 goes with val_256_q90, but pets_train does not go with cars_val."""
        ours, theirs = ({word for word in name.rest if word.isalpha()} for name in (self, other))
        return ours <= theirs or theirs <= ours


def parse_split(name: str, *, any_affix: bool = False) -> SplitName:
    """With `any_affix`, petstrain is a training split too."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()
    spaced = re.sub(r"(hold|held)[\W_]out", r"\1out", spaced)
    words = re.findall(r"\d+|[^\W\d_]+", spaced)
    for affix in (_AFFIX, ".*?") if any_affix else (_AFFIX,):
        for split, spellings in _SPELLINGS.items():
            for index, word in enumerate(words):
                if match := re.fullmatch(f"({affix})??(?:{spellings})({affix})?", word):
                    rest = [*words[:index], *match.groups(), *words[index + 1 :]]
                    return SplitName(name, split, _without_fillers(rest))
    return SplitName(name, None, _without_fillers(words))


def choose_split(
    source: object, names: Sequence[SplitName], split: str, rest: tuple[str, ...] = ()
) -> SplitName | None:
    """The one name for `split`. Among several, the one whose other words are `rest`."""
    found = [name for name in names if name.split == split]
    best = [name for name in found if name.rest == rest] or found
    if len(best) > 1:
        raise UsageError(
            f"{source} has several {split} splits: {', '.join(name.name for name in best)}. "
            "Merge them, or keep only one there."
        )
    return best[0] if best else None


def choose_held_out(
    source: object, names: Sequence[SplitName], train: SplitName
) -> SplitName | None:
    """The validation split, or else the test split."""
    return choose_split(source, names, VALIDATION, train.rest) or choose_split(
        source, names, TEST, train.rest
    )


def _without_fillers(words: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(word for word in words if word and word not in _FILLERS)
