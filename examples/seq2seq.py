"""An encoder and a decoder that learn to reverse padded sequences of digits."""

from functools import partial

import numpy as np

from dlplugins import Builtins, Dataset, Factory, nn
from plugins_contrib import Adam, ClipByGlobalNorm, CosineDecay

PADDING, START, END = 10, 11, 12
TOKENS, LONGEST, WIDTH = 13, 8, 64


def problems(count, rng):
    """Sources, their lengths, what the decoder is shown, and what it should write."""
    lengths = rng.integers(1, LONGEST + 1, count)
    sources, targets = np.full((count, LONGEST), PADDING), np.full((count, LONGEST + 1), PADDING)
    for row, length in enumerate(lengths):
        sources[row, :length] = digits = rng.integers(10, size=length)
        targets[row, : length + 1] = [*digits[::-1], END]
    return sources, lengths, np.insert(targets[:, :-1], 0, START, axis=1), targets


class Reverser(nn.Model):
    def __init__(self, hp):
        self.embed = hp.Embedding(TOKENS, 16, padding_idx=PADDING)
        self.encoder, self.decoder = hp.GRU(16, WIDTH), hp.GRU(16, WIDTH)
        self.attention, self.head = hp.MultiHeadAttention(WIDTH, heads=2), hp.Dense(WIDTH, TOKENS)

    def forward(self, sources, lengths, shown):
        memory, state = self.encoder(self.embed(sources), lengths=lengths)
        outputs, _ = self.decoder(self.embed(shown), state)
        is_real = (sources != PADDING)[:, None, None, :]
        return self.head(outputs + self.attention(outputs, memory, mask=is_real))


def decode(trainer, sources, lengths):
    """Feeds the model its own best guesses."""
    written = np.full((len(sources), LONGEST + 2), START)
    for place in range(LONGEST + 1):
        written[:, place + 1] = trainer.predict(sources, lengths, written[:, :-1])[:, place].argmax(
            -1
        )
    return written[:, 1:]


def main(epochs=8):
    rng = np.random.default_rng(0)
    data = Dataset(*problems(8000, rng), batch_size=32, shuffle=True)
    factory = Factory(Builtins, Adam, CosineDecay, ClipByGlobalNorm)
    hp = factory.new(learning_rate=5e-3, cosine_steps=epochs * len(data), seed=0)
    trainer = hp.Trainer(Reverser(hp), partial(nn.cross_entropy, ignore_index=PADDING))
    trainer.fit(data, epochs)

    sources, lengths, _, targets = problems(500, rng)
    written = decode(trainer, sources, lengths)
    for source, length, answer in zip(sources[:3], lengths, written, strict=False):
        print(source[:length], "->", answer[:length])
    solved = np.mean(((written == targets) | (targets == PADDING)).all(axis=1))
    print(f"new sequences reversed without a mistake: {solved:.1%}")
    return solved


if __name__ == "__main__":
    main()
