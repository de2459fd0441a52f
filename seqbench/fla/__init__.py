"""The layers of flash-linear-attention (FLA), and layers built from its parts, on any machine.

FLA's functions launch Triton kernels, which need a GPU. While such a layer runs, each function that has an *answer*
here is computed by that instead: scans.py and parts.py hold ours, and plain.py those that FLA itself has in torch.
"""
