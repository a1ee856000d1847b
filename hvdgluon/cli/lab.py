"""The options of the network lab, which `run`, `compare` and `bench` share."""

from itertools import product
from typing import Annotated

import typer

from hvdgluon.launch.lab.link import Link
from hvdgluon.launch.lab.network import check_available
from hvdgluon.tools.lists import split_names

Bandwidth = Annotated[
    str | None,
    typer.Option(
        metavar="RATE",
        help="Make each worker and server a host behind a link of this rate, such as 100Mbit.",
    ),
]
Latency = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="Delay each packet between such hosts, one way, as by 20ms."),
]
Jitter = Annotated[
    str | None, typer.Option(metavar="TIME", help="Vary that delay by up to this much.")
]
Loss = Annotated[
    str | None, typer.Option(metavar="SHARE", help="Lose this share of the packets, such as 0.1%.")
]


def checked(link: Link) -> Link:
    """A lab that cannot start is one error here, and not a failure in every row."""
    if link.texts:
        check_available(link)
    return link


def links_of(**lists: str | None) -> list[Link]:
    """Every combination of the options' comma lists. The item `none` leaves a property out."""
    items = [
        [None if text.lower() == "none" else text for text in split_names(f"--{name}", given)]
        or [None]
        for name, given in lists.items()
    ]
    links = [Link.read(**dict(zip(lists, texts, strict=True))) for texts in product(*items)]
    return [checked(link) for link in dict.fromkeys(links)]
