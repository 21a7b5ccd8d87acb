"""A small Laplace problem in the real PaddleScience Solver. Usage: sci_job.py BAD_CALL [CHECKPOINT]"""

import importlib
import sys

import scipy.stats  # noqa: F401  After Paddle 2.6, its import crashes in zlib.

paddle, ppsci = map(importlib.import_module, ("paddle", "ppsci"))


def solver_for(bad_call, checkpoint=None):
    calls = []

    def residual(out):
        calls.append(None)
        laplacian = ppsci.autodiff.hessian(out["u"], out["x"]) + ppsci.autodiff.hessian(out["u"], out["y"])
        return laplacian + (paddle.sqrt(-1 - out["u"] ** 2) if len(calls) == bad_call else out["u"])

    ppsci.utils.misc.set_random_seed(0)
    model, square = ppsci.arch.MLP(("x", "y"), ("u",), 2, 8), ppsci.geometry.Rectangle((0, 0), (1, 1))
    loader = {"dataset": "IterableNamedArrayDataset", "iters_per_epoch": 2, "batch_size": 16}
    inside = ppsci.constraint.InteriorConstraint({"r": residual}, {"r": 0}, square, loader, ppsci.loss.MSELoss())
    optimizer = ppsci.optimizer.Adam(0.01)(model)
    options = {"epochs": 3, "iters_per_epoch": 2, "device": "cpu", "checkpoint_path": checkpoint}
    return ppsci.solver.Solver(model, {inside.name: inside}, "output", optimizer, **options)


if __name__ == "__main__":
    solver_for(int(sys.argv[1]), *sys.argv[2:]).train()
