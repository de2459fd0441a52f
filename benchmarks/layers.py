"""Forward and backward passes of the fast paths, beside plain ones. On one CPU thread, and on CUDA if there is one."""

import torch
import torch.nn.functional as F

from benchmarks.timing import in_new_process, once, peak_gb, run_parts, show
from benchmarks.work import both_passes, milliseconds, training_step, use_one_thread
from seqbench import get_mixer
from seqbench.train.optimizer import take_step
from seqbench_baselines.operators.modal import Modal
from seqbench_baselines.operators.selective import Selective
from tests.baselines import oracles


def compared(name, against, device, works, target=None):
    """The first of `works` is ours, and the fastest of the rest is theirs."""
    ours, *theirs = milliseconds(works, device)
    return [name, against, ours, min(theirs), min(theirs) / ours, target]


def s6(device):
    (u, delta), (b, c) = torch.randn(2, 8, 512, 128, device=device), torch.randn(2, 8, 512, 16, device=device)
    inputs = [
        u,
        F.softplus(delta - 3),
        -torch.arange(1.0, 17, device=device).repeat(128, 1),
        b,
        c,
        torch.zeros_like(u[0, 0]),
    ]
    ours = both_passes(lambda u, delta, a, b, c, _: Selective(delta, -a, b, c).apply(u.mT[..., None]), inputs)
    theirs = [both_passes(each, inputs) for each in oracles.mambapy_scans(128, 16)]
    yield compared("S6 scan", "mambapy's faster scan", device, [ours, *theirs], 3)


def kernels(device):
    for name, width, target in (("dlr", 128, 3), ("dss", 2, 5)):  # DSS's full table is 134 MB for each channel.
        op = get_mixer(name, width, state=4096).to(device).convolution(4096)

        def full_table(weights, log_poles):
            table = (log_poles.to(weights.dtype)[..., None] * torch.arange(4096, device=device)).exp()
            return (weights @ table[0] if len(table) == 1 else (weights[:, None] @ table)[:, 0]).real

        inputs = [op.weights, op.log_poles]
        ours = both_passes(lambda w, p: Modal(w, p, 4096).kernel, inputs)
        works = [ours, both_passes(full_table, inputs)]
        yield compared(f"{name.upper()} kernel, {width} channels", "the full complex table", device, works, target)


def scored_head(device):
    step, learner, batch = training_step("attention", "mqar/64", {"train.precision": "fp32"}, device)
    targets = torch.full((batch.inputs.numel(),), -100, device=device).index_put((batch.scored,), batch.targets)

    def everywhere():
        F.cross_entropy(learner.model(batch.inputs).flatten(0, 1), targets).backward()
        take_step(learner.model, learner.optimizer, 1e-4, learner.config.clip)

    yield compared("Training step on mqar/64", "logits at every position", device, [step, everywhere], 5)


def fast_paths():
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        rows = (row for group in (s6, kernels, scored_head) for row in group(device))
        show(f"Layers on {device}", ["What", "Against", "Ours, ms", "Theirs, ms", "Ratio", "Target"], rows)


def one_dlr_step(label):
    return once(training_step("dlr", label, {"train.batch_size": 1})[0]), peak_gb()


def long_shift():
    seconds, peak = in_new_process(one_dlr_step, "shift/1m")
    print(
        f"\nOne DLR training step on shift/1m at batch 1: {seconds:.0f} s on all cores and {peak:.1f} GB (target: 8)."
    )


if __name__ == "__main__":
    use_one_thread()
    run_parts(fast_paths, long_shift)
