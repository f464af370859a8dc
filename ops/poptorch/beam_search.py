"""CTC prefix beam search, on real tensors."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Path = tuple[int, ...]


def decode(
    probs: Tensor, lengths: Tensor, blank: int, width: int, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each sample's `count` best paths: log probabilities, lengths and zero-padded labels."""
    frames, batch, _ = probs.shape
    scores = torch.full((batch, count), -torch.inf, dtype=probs.dtype)
    sizes = torch.zeros(batch, count, dtype=torch.int32)
    labels = torch.zeros(batch, count, frames, dtype=torch.int32)
    table = probs.detach().cpu().double().numpy()
    for sample, length in enumerate(lengths.tolist()):
        if not 0 <= length <= frames:
            raise ValueError(f"lengths[{sample}] is {length}, but probs has {frames} frames")
        with np.errstate(invalid="ignore"):  # NaN in the input gives NaN scores.
            found = _search(table[:length, sample], blank, width)
        for rank, (path, score) in enumerate(found[:count]):
            scores[sample, rank], sizes[sample, rank] = score, len(path)
            labels[sample, rank, : len(path)] = torch.tensor(path)
    return scores, sizes, labels


def _search(frames: NDArray[np.float64], blank: int, width: int) -> list[tuple[Path, float]]:
    """The surviving paths, best first. A path has two scores: ending in a blank, and not."""
    paths: list[Path] = [()]
    closed, open_ = np.zeros(1), np.full(1, -np.inf)
    for frame in frames:
        total, rows = np.logaddexp(closed, open_), np.arange(len(paths))
        last = np.array([path[-1] if path else blank for path in paths])
        longer = total[:, None] + frame
        longer[rows, last] = closed + frame[last]  # A repeat counts only after a blank.
        longer[:, blank] = -np.inf
        closed, open_ = total + frame[blank], open_ + frame[last]
        row_of = {path: row for row, path in enumerate(paths)}
        for row, path in enumerate(paths):
            if path and (parent := row_of.get(path[:-1])) is not None:
                open_[row] = np.logaddexp(open_[row], longer[parent, path[-1]])
                longer[parent, path[-1]] = -np.inf
        closed = np.concatenate([closed, np.full(longer.size, -np.inf)])
        open_ = np.concatenate([open_, longer.ravel()])
        total = np.logaddexp(closed, open_)
        best = np.argsort(-total, kind="stable")[:width]
        best = best[(total[best] != -np.inf) | (best == best[0])]
        grown = [divmod(i - len(paths), len(frame)) for i in best.tolist()]
        paths = [
            paths[i] if row < 0 else (*paths[row], label)
            for i, (row, label) in zip(best, grown, strict=True)
        ]
        closed, open_ = closed[best], open_[best]
    return list(zip(paths, np.logaddexp(closed, open_).tolist(), strict=True))
