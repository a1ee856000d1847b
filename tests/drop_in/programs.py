"""Programs for one process, which know nothing of hvdgluon: `python programs.py [NAME...]`.

Each prints its figures and weights, and the usual number of rows that its net saw.
"""

import collections
import copy
import json
import os
import pickle
import random
import statistics
import sys

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.contrib import amp
from mxnet.gluon import nn
from mxnet.gluon.contrib.estimator import Estimator

BATCH = 12
SPLIT, WHOLE, rows = {}, {}, []
L2 = gluon.loss.L2Loss()


def split(program):
    SPLIT[program.__name__] = program


def whole(program):
    WHOLE[program.__name__] = program


class CountRows(gluon.Block):
    def __init__(self, axis=0):
        super().__init__()
        self.axis = axis

    def forward(self, x):
        rows.append(x.shape[self.axis])
        return x


class Net(gluon.Block):
    """`forward(net, *inputs)`, with the layers as attributes."""

    def __init__(self, forward, axis=0, **layers):
        super().__init__()
        self.function, self.count = forward, CountRows(axis)
        for name, layer in layers.items():
            setattr(self, name, layer)
        self.initialize(mx.init.Xavier())

    def forward(self, x, *others):
        return self.function(self, self.count(x), *others)


def stack(*layers, ctx=None):
    net = nn.Sequential()
    net.add(CountRows(), *layers)
    net.initialize(mx.init.Xavier(), ctx)
    return net


def mlp(outputs=1):
    return stack(nn.Dense(8, "tanh"), nn.Dense(outputs))


def sgd(net, rate=0.1):
    options = {"learning_rate": rate, "momentum": 0.9, "wd": 1e-3}
    return gluon.Trainer(net.collect_params(), "sgd", options)


def normal(*shape):
    return np.random.randn(*shape).astype("float32")


def loader(*arrays, **options):
    arrays = arrays or (normal(120, 5), normal(120))
    return gluon.data.DataLoader(gluon.data.ArrayDataset(*arrays), BATCH, **options)


def fit(net, loss_of=None, batches=None, trainer=None):
    trainer, losses = trainer or sgd(net), []
    for batch in loader() if batches is None else batches:
        with autograd.record():
            loss = loss_of(*batch) if loss_of else L2(net(batch[0]), batch[1])
        loss.backward()
        trainer.step(BATCH)
        losses.append(loss.sum())
    return [net, *losses]


@split
def classifier():
    """Batch norm, a shuffle, a short last batch, validation and a saved best."""
    data = normal(53, 3, 8, 8), np.random.randint(4, size=53)
    body = nn.HybridSequential()
    body.add(nn.Conv2D(16, 3, use_bias=False), nn.BatchNorm(), nn.Activation("tanh"), nn.Dense(4))
    body.hybridize(static_alloc=True, static_shape=True)
    net, loss_fn, results = stack(body), gluon.loss.SoftmaxCrossEntropyLoss(), []
    trainer = sgd(net)
    for _ in range(3):
        results += fit(net, lambda x, y: loss_fn(net(x), y), loader(*data, shuffle=True), trainer)
        results.append(sum(loss_fn(net(x), y).sum() for x, y in loader(*data)))
        net.save_parameters("best.params")
    net.load_parameters("best.params")
    body.export("exported")
    trainer.save_states("trainer.states")
    with open("trainer.states", "rb") as file:
        states = [state for _, state in sorted(pickle.load(file)[0].items())]
    imported = gluon.SymbolBlock.imports("exported-symbol.json", "data", "exported-0000.params")
    return [*results, *states, imported(nd.array(data[0]))]


@split
def language_model():
    """Time-major and as long as the batch is wide, with carried state and clipping."""

    def forward(net, words, state):
        output, state = net.lstm(net.embed(words), state)
        return net.decode(output.reshape(-1, 8)), state

    layers = {"embed": nn.Embedding(30, 8), "lstm": gluon.rnn.LSTM(8, 2), "decode": nn.Dense(30)}
    net, results = Net(forward, axis=1, **layers), []
    trainer, state = sgd(net, 1.0), net.lstm.begin_state(BATCH)
    gradients = None
    for length in (5, 1, BATCH, 3, 5, 1, 7, 2, BATCH, 4, 4):
        text = nd.array(np.random.randint(30, size=(length + 1, BATCH)))
        with autograd.record():
            output, state = net(text[:-1], [part.detach() for part in state])
            loss = gluon.loss.SoftmaxCrossEntropyLoss()(output, text[1:].reshape(-1)).mean()
        loss.backward()
        gradients = gradients or [parameter.grad() for parameter in net.collect_params().values()]
        results.append(gluon.utils.clip_global_norm(gradients, 0.05))
        trainer.step(1)
    return [net, loss, *results]


@split
def gan():
    """One net's gradient flows through the other, after the script has mixed the rows."""
    generator = stack(nn.Dense(8, use_bias=False), nn.BatchNorm(), nn.Dense(4))
    critic = stack(nn.Dense(8, use_bias=False), nn.BatchNorm(), nn.Activation("tanh"), nn.Dense(1))
    trainers, bce = (sgd(generator), sgd(critic)), gluon.loss.SigmoidBCELoss()
    for real in loader(normal(72, 4)):
        noise, ones = nd.random.normal(shape=(BATCH, 3)), nd.ones(BATCH)
        with autograd.record():
            fake = generator(noise)
            loss = bce(critic(real), ones) + bce(critic(fake.detach()), 1 - ones)
        loss.backward()
        trainers[1].step(BATCH)
        with autograd.record():
            loss = bce(critic(fake + fake.flip(0) / 2), ones)
        loss.backward()
        trainers[0].step(BATCH)
    return [generator, copy.deepcopy(critic), loss]


@split
def contrastive():
    net = mlp(4)

    def loss_of(x, y):
        points, same = net(x), (y.reshape(-1, 1) > 0) == (y.reshape(1, -1) > 0)
        return -(nd.log_softmax(nd.dot(points, points.T)) * same).sum() / same.sum()

    return fit(net, loss_of)


def pad(samples):
    longest = max(map(len, samples))
    padded = [np.pad(sample, ((0, longest - len(sample)), (0, 0))) for sample in samples]
    return nd.array(padded), nd.array(list(map(len, samples)))


@split
def ragged_batches_from_workers():
    def forward(net, x, lengths):
        steps = nd.SequenceMask(net.dense(x), lengths, True, axis=1)
        return {"sum": steps.sum(axis=1), "steps": steps, "note": None}

    samples = [normal(np.random.randint(2, 14), 3) for _ in range(130)]
    net = Net(forward, dense=nn.Dense(1, "tanh", flatten=False))
    batches = gluon.data.DataLoader(samples, BATCH, True, batchify_fn=pad, num_workers=2)
    return fit(net, lambda x, lengths: L2(net(x, lengths)["sum"], lengths / 10), batches)


@split
def samples_that_cannot_travel():
    Sample = collections.namedtuple("Sample", "x y")

    def batchify(samples):
        return nd.array([one.x for one in samples]), nd.array([one.y for one in samples])

    samples = list(map(Sample, normal(120, 5), normal(120)))
    return fit(mlp(), batches=gluon.data.DataLoader(samples, BATCH, batchify_fn=batchify))


@split
def batches_smaller_than_the_job():
    net = Net(lambda net, x: net.dense(x).squeeze().reshape(-1), dense=nn.Dense(1))
    other = Net(lambda net, x: net.dense(x).squeeze(), dense=nn.Dense(2))
    batches = [(nd.array(normal(n, 5)),) for n in (1, 1, 12, 2, 12, 1, 3, *[12] * 9)]
    return [
        *fit(net, lambda x: net(x) ** 2, batches),
        *fit(other, lambda x: other(x) ** 2, batches),
    ]


@split
def several_contexts():
    contexts = [mx.cpu(0), mx.cpu(1)]
    net = stack(nn.Dense(8, use_bias=False), nn.BatchNorm(), nn.Dense(1), ctx=contexts)
    trainer = sgd(net, 0.02)
    for batch in gluon.data.DataLoader(list(zip(normal(192, 5), normal(192), strict=True)), 24):
        parts = [gluon.utils.split_and_load(array, contexts) for array in batch]
        with autograd.record():
            losses = [L2(net(x), y) for x, y in zip(*parts, strict=True)]
        for loss in losses:
            loss.backward()
        trainer.step(24)
    return [net, *losses, *net[1].weight.list_grad(), *net[2].running_var.list_data()]


@split
def record_files():
    with_labels = [mx.recordio.IRHeader(0, float(i % 3), i, 0) for i in range(120)]
    records = mx.recordio.MXRecordIO("images.rec", "w")
    for header in with_labels:
        image = np.random.randint(255, size=(4, 4, 3), dtype="uint8")
        records.write(mx.recordio.pack_img(header, image, img_fmt=".png"))
    records.close()
    images = mx.io.ImageRecordIter(path_imgrec="images.rec", data_shape=(3, 4, 4), batch_size=BATCH)
    arrays = mx.io.NDArrayIter(normal(115, 5), normal(115), BATCH, shuffle=True)
    return [
        *fit(mlp(), batches=((batch.data[0] / 255, batch.label[0]) for batch in images)),
        *fit(mlp(), batches=((batch.data[0], batch.label[0]) for batch in arrays)),
    ]


@split
def sparse_gradients():
    data = np.random.randint(50, size=(120, 2)).astype("float32"), normal(120)
    dense = stack(nn.Embedding(50, 4, sparse_grad=True), nn.Dense(1))
    return fit(dense, batches=loader(*data))


@split
def loss_scaling():
    net = mlp()
    trainer = sgd(net)
    amp.amp._amp_initialized = amp.amp._amp_loss_scale_initialized = True
    amp.amp._loss_scaler = amp.amp.LossScaler()
    amp.init_trainer(trainer)
    for number, (x, y) in enumerate(loader()):
        with autograd.record():
            loss = L2(net(x), y) * (1e38 if number == 4 else 1)
            with amp.scale_loss(loss, trainer) as scaled:
                autograd.backward(scaled)
        trainer.step(BATCH)
    amp.amp._amp_initialized = False
    return [net, trainer._amp_loss_scaler.loss_scale]


@split
def estimator():
    net = mlp()
    fitter = Estimator(net, L2, train_metrics=mx.metric.MAE(), trainer=sgd(net), context=mx.cpu())
    fitter.logger.disabled = True
    fitter.fit(loader(shuffle=False), loader(), epochs=2)
    return [net, *(metric.get()[1] for metric in (*fitter.train_metrics, *fitter.val_metrics))]


@split
def a_loss_inside_the_net():
    """It also returns a value that no sample has a part in, and branches on the mode."""

    def forward(net, x, y):
        output = net.dense(x)
        return (L2(output, y), net.dense.weight.data() ** 2) if autograd.is_training() else output

    net = Net(forward, dense=nn.Dense(1))
    return fit(net, lambda x, y: sum(part.sum() for part in net(x, y)))


@split
def parameters_and_inputs_outside_the_call():
    net = Net(lambda net, x, shift: net.dense(x + shift).tanh(), dense=nn.Dense(1))
    shift, scale = nd.ones((1, 5)), nd.ones(5)
    for array in (shift, scale):
        array.attach_grad()
    for x, y in loader():  # with no trainer
        with autograd.record():
            loss = L2(net(x * scale, shift), y).sum() + (net.dense.weight.data() ** 2).sum()
        loss.backward()
        for array in (shift, scale, net.dense.weight.data()):
            array -= 0.01 * array.grad
        with autograd.record():
            output = net(x, shift)
        (by_weight,) = autograd.grad(output, [net.dense.weight.data()])
    return [net, shift, scale, by_weight]


@split
def accumulation_in_float64():
    net = mlp()
    net.cast("float64")
    net.collect_params().setattr("grad_req", "add")
    trainer = sgd(net)
    for number, batch in enumerate(loader(np.random.randn(120, 5), np.random.randn(120))):
        with autograd.record():
            loss = L2(net(batch[0]), batch[1])
        loss.backward()
        if number % 2:
            trainer.step(2 * BATCH)
            net.collect_params().zero_grad()
    return [net]


@split
def numpy_arrays():
    mx.npx.set_np()
    net = stack(nn.Dense(8, use_bias=False), nn.BatchNorm(), nn.Dense(1))
    results = fit(net, batches=loader(mx.np.array(normal(120, 5)), normal(120)))
    results = list(map(values, results))
    mx.npx.reset_np()
    return results


@whole
def a_net_that_mixes_its_samples():
    return fit(Net(lambda net, x: net.dense(x - x.mean(axis=0)), dense=nn.Dense(1)))


@whole
def mixing_behind_a_gate_that_starts_shut():
    net = Net(
        lambda net, x: net.dense(x) + net.gate(x.mean(axis=0, keepdims=True)),
        dense=nn.Dense(1),
        gate=nn.Dense(1, weight_initializer="zeros", use_bias=False),
    )
    return fit(net, trainer=gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-5}))


@whole
def a_mean_loss_inside_the_net():
    net = Net(lambda net, x, y: L2(net.dense(x), y).mean(), dense=nn.Dense(1))
    return fit(net, net)


@whole
def a_net_that_draws_noise():
    net = Net(lambda net, x: net.dense(x + nd.random.normal_like(x)), dense=nn.Dense(1))
    other = Net(lambda net, x: net.dense(x) * random.random(), dense=nn.Dense(1))
    return [*fit(net), *fit(other), nd.random.uniform(shape=3), random.random()]


@whole
def a_net_that_keeps_an_array():
    kept = []

    def forward(net, x):
        kept.append(net.hidden(x))
        return net.dense(kept[-1])

    net = Net(forward, hidden=nn.Dense(4), dense=nn.Dense(1))
    return [*fit(net, lambda x, y: L2(net(x), y).sum() + kept[-1].abs().mean()), len(kept)]


@whole
def a_net_that_keeps_its_output():
    kept = []
    net = Net(lambda net, x: kept.append(net.dense(x)) or kept[-1], dense=nn.Dense(1))
    return [*fit(net), *kept]


@whole
def a_net_with_a_hook_or_a_counter():
    def counting(net, x):
        net.seen = getattr(net, "seen", 0) + len(x)
        return net.dense(x)

    net, other, sums = mlp(), Net(counting, dense=nn.Dense(1)), []
    net[1].register_forward_hook(lambda _, __, output: sums.append(output.sum()))
    return [*fit(net), *sums, *fit(other), other.seen]


@whole
def a_batch_norm_of_its_own():
    class Norm(gluon.Block):
        def __init__(self):
            super().__init__()
            self.mean = self.params.get("mean", shape=5, init="zeros", grad_req="null")
            self.var = self.params.get("var", shape=5, init="ones", grad_req="null")

        def forward(self, x):
            return nd.BatchNorm(x, nd.ones(5), nd.zeros(5), self.mean.data(), self.var.data())

    return fit(stack(nn.Dense(5), Norm(), nn.Dense(1)))


@whole
def an_operator_with_its_own_backward():
    def forward(net, x, y):
        return nd.SoftmaxOutput(net.dense(x), y > 0, normalization="batch")

    net = Net(forward, dense=nn.Dense(2))
    return fit(net, net)


def batches_in_turn(net, each, steps=8):
    trainer, losses = sgd(net), []
    for step in range(steps):
        with autograd.record():
            loss = ((net(each(step)) - 1) ** 2).mean()
        loss.backward()
        trainer.step(1, ignore_stale_grad=True)
        losses.append(loss)
    return [net, *losses]


@split
def a_layer_that_joins_later():
    stage = {}

    def forward(net, x):
        return net.second(net.first(x)) if stage["grown"] else net.first(x)

    net = Net(forward, first=nn.Dense(4, in_units=4), second=nn.Dense(4, in_units=4))
    return batches_in_turn(
        net, lambda n: stage.update(grown=n > 9) or nd.array(normal(BATCH, 4)), 20
    )


@whole
def a_counter_in_the_forward_pass():
    calls = 0

    def forward(net, x):
        nonlocal calls
        calls += 1
        return net.dense(x) * calls / 20

    net = Net(forward, dense=nn.Dense(4))
    return [*batches_in_turn(net, lambda _: nd.array(normal(BATCH, 4))), calls]


@whole
def mixing_that_begins_above_a_threshold():
    limit = nn.HybridLambda(lambda F, h: F.broadcast_div(h, F.maximum(h.abs().max(), 5)))
    limit.hybridize()
    net = stack(nn.Dense(4), limit)
    return batches_in_turn(net, lambda step: nd.array(normal(BATCH, 4)) * (1 if step < 4 else 10))


@whole
def mixing_in_the_backward_pass_alone():
    net = stack(nn.Dense(4), nn.Lambda(lambda h: h - (h.mean(0) - h.mean(0).detach())))
    return batches_in_turn(net, lambda _: nd.array(normal(BATCH, 4)))


@split
def data_sets_with_a_generator_or_a_cursor():
    class Stateful(gluon.data.Dataset):
        def __init__(self):
            self.random, self.rows = np.random.RandomState(0), iter(range(99))

        def __len__(self):
            return 8 * BATCH

    class Drawn(Stateful):
        def __getitem__(self, _):
            return self.random.randn(4).astype("float32")

    class Read(Stateful):
        def __getitem__(self, _):
            return np.full(4, next(self.rows) / 99, "float32")

    net = mlp()
    sgd(net)  # from here on, loaders are shared
    drawn, read = (iter(gluon.data.DataLoader(kind(), BATCH)) for kind in (Drawn, Read))
    return batches_in_turn(net, lambda _: next(drawn) + next(read))


def values(result):
    if isinstance(result, gluon.Block):
        return np.concatenate([values(p.data(mx.cpu())) for p in result.collect_params().values()])
    return np.ravel(result.asnumpy() if isinstance(result, nd.NDArray) else result)


def main():
    for name, program in (SPLIT | WHOLE).items():
        if name in (sys.argv[1:] or [name]):
            for seed in (random.seed, np.random.seed, mx.random.seed):
                seed(1)
            rows.clear()
            results = np.concatenate(list(map(values, program()))).tolist()
            print("RESULT", json.dumps([name, statistics.median(rows), results]))
    print("RESULT", json.dumps(["files", 0, sorted(os.listdir())]))


if __name__ == "__main__":
    main()
