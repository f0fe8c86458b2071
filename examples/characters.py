"""Character models of Python's own help text, as an LSTM and as a transformer, that write samples."""

from pydoc_data.topics import topics

import numpy as np

from dlplugins import Builtins, Dataset, Factory, nn, symbolic
from plugins_contrib import Adam, ClipByGlobalNorm, CosineDecay

CONTEXT, WIDTH = 64, 128


class Recurrent(nn.Model):
    def __init__(self, hp, alphabet):
        self.embed, self.lstm = hp.Embedding(alphabet, 32), hp.LSTM(32, WIDTH)
        self.head = hp.Dense(WIDTH, alphabet)

    def forward(self, tokens):
        outputs, _ = self.lstm(self.embed(tokens))
        return self.head(outputs)


class Transformer(nn.Model):
    def __init__(self, hp, alphabet):
        self.embed = hp.Embedding(alphabet, WIDTH, init=nn.init.normal(std=0.1))
        self.places = hp.weight((CONTEXT, WIDTH), nn.init.normal(std=0.1))
        blocks = [hp.TransformerBlock(WIDTH, heads=4, causal=True) for _ in range(2)]
        self.body = nn.Sequential(*blocks, hp.LayerNorm(WIDTH), hp.Dense(WIDTH, alphabet))

    def forward(self, tokens):
        return self.body(self.embed(tokens) + self.places)


def sample(model, start, length=200, temperature=0.7):
    next_odds = symbolic(
        lambda window: nn.softmax(model(window[None])[0, -1] / temperature)
    ).compile()
    rng, tokens = np.random.default_rng(0), list(start)
    for _ in range(length):
        odds = next_odds(np.array(tokens[-CONTEXT:]))
        tokens.append(rng.choice(len(odds), p=odds))
    return tokens[len(start) :]


def main(epochs=4, characters=None):
    text = " ".join(" ".join(topics.values()).split())[:characters]
    alphabet, tokens = np.unique(list(text), return_inverse=True)
    windows = np.lib.stride_tricks.sliding_window_view(tokens, CONTEXT + 1)[::CONTEXT]
    data = Dataset(windows[:, :-1], windows[:, 1:], batch_size=16, shuffle=True, drop_last=True)
    losses = {}
    for kind, rate in ((Recurrent, 1e-2), (Transformer, 3e-3)):
        factory = Factory(Builtins, Adam, CosineDecay, ClipByGlobalNorm)
        hp = factory.new(learning_rate=rate, cosine_steps=epochs * len(data), seed=0)
        model = kind(hp, len(alphabet))
        losses[kind.__name__] = loss = hp.Trainer(model, nn.cross_entropy).fit(data, epochs)[
            "loss"
        ][-1]
        print(f"{kind.__name__}, at a training loss of {loss:.2f} nats a character:")
        print("".join(alphabet[sample(model, windows[100, :-1])]), end="\n\n")
    return losses


if __name__ == "__main__":
    main()
