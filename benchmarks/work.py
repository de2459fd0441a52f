"""The work in torch that several benchmarks time."""

import functools

import numpy as np
import torch

from benchmarks.timing import in_turns
from seqbench import get_task
from seqbench.core.devices import synchronize
from seqbench.core.limits import keep_freed_memory
from seqbench.layers.build import build_model
from seqbench.layers.resolve import resolve
from seqbench.train.batches import make_batches
from seqbench.train.learner import Learner

PRODUCT_FLOP = 2 * 512**3


def use_one_thread():
    """With memory handled as on the command line."""
    torch.set_num_threads(1)
    keep_freed_memory()


def product():
    """A product of 512×512 matrices, which sets the core's own rate."""
    return functools.partial(torch.mm, *torch.randn(2, 512, 512))


def share_of_the_rate(flop, seconds, product_seconds):
    return f"{(flop / seconds) / (PRODUCT_FLOP / product_seconds):.0%}"


def milliseconds(works, device="cpu", turns=7):
    """The least of each, until the device has finished it."""

    def finish(work):
        work()
        synchronize(torch.device(device))

    return [1000 * seconds for seconds in in_turns([functools.partial(finish, work) for work in works], turns)]


def both_passes(function, inputs):
    """A work that returns the inputs' gradients."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    dy = function(*inputs).detach()

    def work():
        grads = torch.autograd.grad(function(*inputs), inputs, dy, allow_unused=True)
        return [grad for grad in grads if grad is not None]

    assert all(grad.isfinite().all() for grad in work())
    return work


def training_step(model, label, settings, device="cpu", **params):
    """A work that takes one step with the optimizer, and its learner and batch."""
    task, device = get_task(label, **params), torch.device(device)
    spec = resolve(model, task, settings, 0, device)
    learner = Learner(build_model(spec.model, task), task, spec.train, device)
    batch = make_batches(task, *task.take("train", np.arange(spec.train.batch_size)))[0].to(device)
    return lambda: learner.train_step([batch], 1e-4), learner, batch
