import numpy as np
import torch

from ulpfreeze.optim import GAF

SHAPES = [(3, 5), (1,), (7,), (2, 2, 2)]


def zeros(dtype=torch.float32):
    return [torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in SHAPES]


def flat(tensors):
    return torch.cat([t.detach().flatten() for t in tensors])


def offer(gaf, params, vector):
    pieces = torch.as_tensor(vector).split([p.numel() for p in params])
    for param, piece in zip(params, pieces, strict=True):
        param.grad = piece.to(param.dtype).view_as(param).clone()
    gaf.accumulate()


def filtered(vectors, dtype=torch.float32, **options):
    """Take one step, and return the gradient that it used, whether it stepped, and the GAF."""
    w = torch.zeros(len(vectors[0]), dtype=dtype, requires_grad=True)
    gaf = GAF(torch.optim.SGD([w], lr=1), **options)
    for vector in vectors:
        offer(gaf, [w], vector)
    stepped = gaf.step()
    return (-w).tolist(), stepped, gaf


def brute_force(vectors, threshold, metric):
    """The rule as the docs state it, on flat float64 arrays."""
    accepted, distances = [vectors[0]], []
    for b in vectors[1:]:
        a = np.mean(accepted, 0)
        if metric == "l2":
            distances.append(((a - b) ** 2).sum() / (a @ a + b @ b))
        else:
            x, y = (np.sign(a), np.sign(b)) if metric == "sign" else (a, b)
            distances.append(1 - x @ y / np.linalg.norm(x) / np.linalg.norm(y))
        if distances[-1] <= threshold:
            accepted.append(b)
    return np.mean(accepted, 0) * (len(accepted) > 1), distances


def network(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3))


def batches(steps, count, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def batch():
        return torch.randn(6, 5, generator=generator), torch.randint(3, (6,), generator=generator)

    return [[batch() for _ in range(count)] for _ in range(steps)]


def gaf_step(model, gaf, micro):
    for inputs, labels in micro:
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        gaf.accumulate()
    return gaf.step()
