"""ESS as it is defined: one SVD per position, in float64."""

import numpy as np


def singular_values(matrix, stride=1):
    matrix = np.asarray(matrix, np.float64)
    return [np.linalg.svd(matrix[cut:, :cut], compute_uv=False) for cut in range(stride, len(matrix), stride)]


def entropy_ess(values):
    p = values[values > 0] / values.sum()
    return float(np.exp(-(p * np.log(p)).sum())) if len(p) else 0.0


def assert_matches(ess, matrices, tolerance=1e-3, stride=1):
    for b, sample in enumerate(ess.samples):
        for h, head in enumerate(ess.heads):
            matrix = np.asarray(matrices[sample, head].detach(), np.float64)
            spectra = [np.linalg.svd(matrix[i * stride :, : i * stride], compute_uv=False) for i in ess.positions]
            np.testing.assert_allclose(ess.entropy[b, h], [entropy_ess(s) for s in spectra], rtol=1e-8, atol=1e-8)
            assert ess.tolerance[b, h].tolist() == [(s > tolerance).sum() for s in spectra]
