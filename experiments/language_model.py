"""Train an LSTM to predict the next character of a text file, alone or as a job:

python experiments/language_model.py --text book.txt
hvdgluon run -n 2 -- python experiments/language_model.py --text book.txt
"""

import argparse
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon.contrib.data import IntervalSampler

import hvdgluon as hg
from hvdgluon.errors import HvdgluonError, UsageError


class LanguageModel(gluon.Block):
    def __init__(self, characters: int, width: int, dropout: float) -> None:
        super().__init__()
        with self.name_scope():
            self.embedding = gluon.nn.Embedding(characters, width)
            self.lstm = gluon.rnn.LSTM(width, layout="NTC", input_size=width)
            self.dropout = gluon.nn.Dropout(dropout)
            tied = self.embedding.params
            self.decoder = gluon.nn.Dense(characters, in_units=width, flatten=False, params=tied)

    def forward(self, x: nd.NDArray, state: list | None) -> tuple[nd.NDArray, list]:
        state = state or self.lstm.begin_state(len(x), ctx=x.context)
        output, state = self.lstm(self.embedding(x), state)
        # The next segment starts from this state, but its gradient stops there.
        return self.decoder(self.dropout(output)), [part.detach() for part in state]


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(topics.values())  # Python's language reference, which help() shows
    try:
        return path.expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def make_loader(ids: np.ndarray, streams: int, length: int) -> hg.DataLoader:
    """Cuts the text into streams. Each row of a batch continues that row of the batch before."""
    batches = (len(ids) - 1) // (streams * length)
    used = batches * streams * length
    segments = gluon.data.ArrayDataset(*(ids[i : used + i].reshape(-1, length) for i in (0, 1)))
    order = IntervalSampler(len(segments), batches)
    return hg.DataLoader(segments, sampler=order, global_batch_size=streams)


def losses(net: LanguageModel, loader: hg.DataLoader, training: bool) -> Iterator[nd.NDArray]:
    """Yields each batch's loss for every character."""
    ctx, state = hg.init().ctx, None
    for x, y in loader:
        with autograd.record() if training else autograd.pause():
            scores, state = net(x.as_in_context(ctx), state)
            loss = -nd.pick(nd.log_softmax(scores), y.as_in_context(ctx))
        yield loss


def train(args: argparse.Namespace) -> LanguageModel:
    text = read_text(args.text)
    if len(text) < (least := 10 * (args.batch_size * args.bptt + 1)):
        raise UsageError(
            f"The text has {len(text)} characters, and needs {least} for its held-out tenth to "
            "fill a batch. Use a longer one, or lower --batch-size or --bptt."
        )
    alphabet = {character: number for number, character in enumerate(sorted(set(text)))}
    ids = np.fromiter(map(alphabet.get, text), np.int32, len(text))
    loader, held_out = (
        make_loader(part, args.batch_size, args.bptt) for part in np.split(ids, [-(len(ids) // 10)])
    )

    job = hg.init()
    mx.random.seed(args.seed)
    net = LanguageModel(len(alphabet), args.width, args.dropout)
    net.initialize(mx.init.Xavier(), ctx=job.ctx)
    # clip_norm clips the global gradient. clip_global_norm would clip each rank's share of it.
    options = {"learning_rate": args.lr}
    trainer = hg.Trainer(net.collect_params(), "sgd", options, clip_norm=args.clip_norm)

    for epoch in range(1, args.epochs + 1):
        for loss in losses(net, loader, training=True):
            loss.backward()
            trainer.step(loss.size)  # this rank's characters
            if trainer.should_stop:  # SIGTERM
                break
        if args.save and job.rank == 0:
            net.save_parameters(str(args.save))
        if trainer.should_stop:
            break
        metric = mx.metric.Loss()
        for loss in losses(net, held_out, training=False):
            metric.update(None, loss)
        perplexity = np.exp(hg.reduce_metric(metric).get()[1])
        if job.rank == 0:
            print(f"epoch {epoch}: held-out perplexity {perplexity:.3f}", flush=True)
    return net


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a language model, alone or as a job.")
    add = parser.add_argument
    add("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
    add("--epochs", type=int, default=3, help="default: 3")
    add("--batch-size", type=int, default=32, help="streams, over all ranks (default: 32)")
    add("--bptt", type=int, default=35, help="characters that a gradient goes back (default: 35)")
    add("--width", type=int, default=128, help="of the embedding and the LSTM (default: 128)")
    add("--dropout", type=float, default=0.1, help="default: 0.1")
    add("--lr", type=float, default=5, help="default: 5")
    add("--clip-norm", type=float, default=0.25, help="default: 0.25")
    add("--seed", type=int, default=0, help="default: 0")
    add("--save", type=Path, metavar="FILE", help="write the weights here after each epoch")
    args = parser.parse_args()
    for name in ("epochs", "batch_size", "bptt", "width", "lr", "clip_norm"):
        if not 0 < (value := getattr(args, name)) < math.inf:
            raise UsageError(f"--{name.replace('_', '-')} must be positive, not {value}.")
    if not 0 <= args.dropout < 1:
        raise UsageError(f"--dropout must be at least 0 and below 1, not {args.dropout}.")
    if not 0 <= args.seed < 2**30:
        raise UsageError(f"--seed must be from 0 to {2**30 - 1}, not {args.seed}.")
    if args.save and (args.save.is_dir() or not args.save.parent.is_dir()):
        raise UsageError(f"--save must name a file in a folder that exists, not {args.save}.")
    return args


if __name__ == "__main__":
    try:
        train(parse_arguments())
    except (HvdgluonError, OSError) as error:
        sys.exit(f"error: {error}")
