"""Learns to transcribe noisy signals with CTC, and decodes them by beam search."""

import torch
from torch import Tensor, nn

import poptorch_like as poptorch

LETTERS, FRAMES, LENGTH = "_abcd", 12, 3


def signals(count: int) -> tuple[Tensor, Tensor]:
    """Words, and for each of their letters two noisy frames of it and two of silence."""
    words = torch.randint(1, len(LETTERS), (count, LENGTH))
    frames = torch.stack([words, words, words * 0, words * 0], dim=2).flatten(1)
    clean = nn.functional.one_hot(frames, len(LETTERS))
    return clean + 0.15 * torch.randn(clean.shape), words


class Transcriber(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(len(LETTERS), 32, 3, padding=1), nn.ReLU(), nn.Conv1d(32, len(LETTERS), 1)
        )
        self.loss = nn.CTCLoss()

    def forward(self, signal: Tensor, words: Tensor | None = None) -> tuple[Tensor, ...] | Tensor:
        probs = self.layers(signal.mT).permute(2, 0, 1).log_softmax(2)
        frames = torch.full((len(signal),), FRAMES)
        if words is None:
            return poptorch.ctc_beam_search_decoder(probs, frames, beam_width=8)
        return self.loss(probs, words, frames, torch.full_like(frames, LENGTH))


def spelled(labels: Tensor) -> str:
    return "".join(LETTERS[label] for label in labels)


def main() -> None:
    torch.manual_seed(0)
    model = Transcriber()
    optimizer = poptorch.optim.Adam(model.parameters(), lr=0.02)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    for step in range(151):
        loss = trainer(*signals(32))
        if step % 50 == 0:
            print(f"Step {step}: loss {loss:.4f}")

    signal, words = signals(4)
    _, lengths, paths = poptorch.inferenceModel(model)(signal)
    for word, length, path in zip(words, lengths[:, 0], paths[:, 0], strict=True):
        print(f"Sent {spelled(word)}, read {spelled(path[:length])}")


if __name__ == "__main__":
    main()
