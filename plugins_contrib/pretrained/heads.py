"""What turns hidden states into logits."""

from dlplugins import Models, Value, nn
from plugins_contrib.pretrained.model import blank
from plugins_contrib.pretrained.settings import ACTIVATIONS
from plugins_contrib.pretrained.transformer import Design, dropped

_NEW_WEIGHTS = nn.init.normal(std=0.02)


class Classifier(nn.Model):
    """From (..., width) to (..., classes). With an `activation`, a `pooler` comes first."""

    def __init__(
        self,
        hp: Models,
        width: int,
        classes: int,
        activation: str | None = None,
        dropout: float = 0.0,
        pooler_dropout: float = 0.0,
        bias: bool = True,
    ) -> None:
        self.activation, self.dropout, self.pooler_dropout = activation, dropout, pooler_dropout
        self.pooler = hp.Dense(width, width, init=_NEW_WEIGHTS) if activation else None
        self.output = hp.Dense(width, classes, bias, init=_NEW_WEIGHTS)

    def forward(self, x: Value) -> Value:
        if self.pooler is not None and self.activation:
            x = ACTIVATIONS[self.activation](self.pooler(dropped(x, self.pooler_dropout)))
        return self.output(dropped(x, self.dropout))


class Vocabulary(nn.Model):
    """From (..., width) to (..., tokens). With an `activation`, it is a masked-word head."""

    def __init__(
        self, hp: Models, design: Design, tokens: int, is_tied: bool, activation: str | None = None
    ) -> None:
        self.activation = activation
        if activation:
            self.transform = hp.Dense(design.width, design.width, init=blank)
            self.norm, self.bias = design.norm(hp), hp.weight(tokens, blank)
        self.output = None if is_tied else hp.Dense(design.width, tokens, False, init=blank)

    def forward(self, x: Value, embedding: Models.Embedding) -> Value:
        if self.activation:
            x = self.norm(ACTIVATIONS[self.activation](self.transform(x)))
        logits = x @ embedding.weight.T if self.output is None else self.output(x)
        return logits + self.bias if self.activation else logits
