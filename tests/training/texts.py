"""Ragged rows, a model of them and an augmentation, for tests in one process and in several."""

import numpy as np

from dlplugins import Dataset, nn, token_mask

IDS = [[(row * 3 + at * at) % 7 for at in range(row * 5 % 6 + 2)] for row in range(21)]
LABELS = [sum(row) % 3 for row in IDS]
TAGS = [[token % 3 for token in row] for row in IDS]


class Tagger(nn.Model):
    def __init__(self, hp):
        self.embed = hp.Embedding(7, 3)

    def forward(self, ids, mask):
        return self.embed(ids) * mask[..., None]


class Classifier(Tagger):
    def forward(self, ids, mask):
        return super().forward(ids, mask).sum(1)


def dropping(share):
    def drop_words(rng, ids, mask, target):
        if rng is not None:
            ids = np.where(rng.random(ids.shape) < share, 0, ids)
        return ids, mask, target

    return drop_words


def texts(target=LABELS, ids=IDS, **options):
    defaults = {"batch_size": 5, "pad_value": (0, 0, -100), "by_length": True}
    return Dataset(ids, token_mask(ids), target, **defaults | options)
