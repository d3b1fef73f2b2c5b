"""Random `forward` bodies, and the model that they run in. Every tensor has one shape."""

import contextlib
import random
import textwrap

import torch
import torch.nn.functional as F
from torch import nn

SHAPE = 3, 4, 4
VARIABLES = "abcde"
# In a template `$` is a variable, `@` an expression, `!` a variable to assign, and `#` a block.
LAYERS = "linear", "conv", "norm", "rms", "drop", "relu", "act", "scale", "path", "skip", "inner"
EXPRESSIONS = [
    *[f"self.{layer}(@)" for layer in (*LAYERS, "block")] * 2,
    # A channel norm keeps a channels-last layout, where torch may not.
    *("self.bn(@.contiguous())", "self.gn(@.contiguous())", "self.bn(self.conv(@.contiguous()))"),
    *["$"] * 8,
    *["(@ + @)", "(@ * @)", "(@ - $)", "torch.add(@, $)", "(@ + self.gain)"] * 2,
    *("(@ * 0.5)", "(1.7 - @)", "(@ / 3)", "(-@)", "(@ * self.calls)", "(@ / (2 + @.sigmoid()))"),
    *("F.gelu(@)", "F.silu(@)", "@.tanh()", "F.relu(@).square()", "F.relu6(@)", "F.hardswish(@)"),
    *("@.clamp(min=-0.5, max=0.7)", "F.leaky_relu(@, 0.2, True)", "@.mul_(0.5)", "@.add_($)"),
    *("@.transpose(1, 2)", "@.permute(0, 2, 1).contiguous()", "@.reshape(3, 16).view(3, 4, 4)"),
    *("@.view(3, 2, 2, 4).permute(2, 0, 3, 1).unbind(0)[1].repeat(1, 1, 2)", "@.chunk(1, 2)[0]"),
    *("@[:, :]", "@.mT", "@.detach()", "@.to($.dtype)", "@.clone()", "@.softmax(-1)"),
    *("(@ * @.mean(-1, keepdim=True))", "(@ + $[:, :1])", "(@ * $.shape[-1] ** -0.5)"),
    *("F.layer_norm(@, (4,), 1 + self.gain)", "F.dropout(@, 0.3, self.training)", "centered(@, 1)"),
    *("F.linear(@, self.linear.weight)", "(@ + torch.rand_like($))", "(@ + self.bn.running_mean)"),
    *("halved(@)", "self.note(@)", "(@ if $.sum() > 0.1 else @)", "torch.cat([@, @], 1)[:, 2:6]"),
    *("pair(@, second=@)[0]", "self.gated(@)", "first(@, @, extra=$)", "(lambda t: t * $)(@)"),
]
STATEMENTS = [
    *["! = @"] * 14,
    *("! += @", "! *= @", "!, ! = @, @", "!, ! = pair(@, @)", "! = ! = @", "self.kept = @"),
    *("halved($)", "self.note($)", "$[0] = 1.0", "self.calls += 1", "self.drop.p = 0.1"),
    *("self.bn.eval()", "kept += (@,)", "listed.append(@)", "! = [t + $ for t in (@, $)][1]"),
]
BLOCKS = [
    *("if $.mean() > 0.01:\n#\nelse:\n#", "if self.calls % 2:\n#", "if $.ndim == 3:\n#"),
    *('if self.mode == "one":\n#', 'if self.mode not in ("one", "two"):\n#\nelse:\n#'),
    *("for _ in range(2):\n#", "for ! in (@, @):\n#", "for ! in self.states(@):\n#"),
    "for turn in range(3):\n#\n    if turn == 1:\n        break\n#",
    "for turn in range(2):\n#\n    if turn:\n        continue\n#",
    *("with torch.no_grad():\n#", "if self.calls > 1:\n#\n    return @, kept, listed"),
    *("try:\n#\nfinally:\n#", "with contextlib.suppress(KeyError):\n#\n    {}[0]\n#"),
]


def source(seed):
    draw = random.Random(seed)

    def filled(template, depth):
        return "".join(part(character, depth) for character in template)

    def part(character, depth):
        if character == "@" and depth < 2:
            return filled(draw.choice(EXPRESSIONS), depth + 1)
        if character == "#":
            return textwrap.indent(block(draw.randint(1, 2), 0.15), "    ")
        return draw.choice(VARIABLES) if character in "$!@" else character

    def block(length, nesting):
        kinds = (BLOCKS if draw.random() < nesting else STATEMENTS for _ in range(length))
        return "\n".join(filled(draw.choice(kind), 0) for kind in kinds)

    start = "c, d, e, kept, listed = self.linear(a), a * 1, b, (), []"
    body = "\n".join(
        [start, block(draw.randint(2, 7), 0.2), filled("return @, $, kept, listed", 0)]
    )
    return f"def forward_{seed}(self, a, b):\n{textwrap.indent(body, '    ')}\n"


def halved(x):
    return x.mul_(0.5)


def pair(first, second):
    return first + second, second


def first(*values, **options):
    return values[0] - options["extra"]


def centered(x, dim):
    x = x - x.mean(dim, keepdim=True)
    return x / torch.sqrt(x.pow(2).mean(dim, keepdim=True) + 0.1)


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.01))


class LayerScale(RMSNorm):
    def forward(self, x):
        return x * self.weight


class DropPath(nn.Module):
    def forward(self, x):
        mask = x.new_empty((x.shape[0],) + (1,) * (x.ndim - 1)).bernoulli_(0.7)
        return x * mask.div_(0.7)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(4, eps=0.01), nn.Linear(4, 4)

    def forward(self, x):
        return x + self.linear(self.norm(x).softmax(1))


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.conv = nn.Linear(4, 4), nn.Conv1d(4, 4, 3, padding=1)
        self.bn, self.gn = nn.BatchNorm1d(4, eps=0.01), nn.GroupNorm(2, 4, eps=0.01)
        self.norm, self.rms, self.block = nn.LayerNorm(4, eps=0.01), RMSNorm(), Block()
        self.drop, self.relu, self.act = nn.Dropout(0.3), nn.ReLU(inplace=True), nn.GELU()
        self.scale, self.path, self.skip = LayerScale(), DropPath(), nn.Identity()
        self.inner = nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.Dropout(0.2), Block(), Block())
        self.wide, self.gain = nn.Linear(4, 8), nn.Parameter(torch.zeros(4))
        self.calls, self.notes, self.kept, self.mode = 1, [], None, "one"

    def note(self, x):
        """Watch a value, and its gradient."""
        if x.requires_grad:
            x.retain_grad()
        self.notes.append((x, x.detach().clone()))
        return x

    def gated(self, x):
        value, gate = self.wide(x).chunk(2, -1)
        return value * F.gelu(gate)

    def states(self, x):
        yield x
        yield halved(x)


NAMES = contextlib, F  # the bodies use them
