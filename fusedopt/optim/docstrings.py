"""The text that the optimizers' docstrings share, written once."""

import inspect
import re
import textwrap
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)

# Entries of an `Args:` section. A line "<name>" in a class's docstring stands for one.
SHARED = {
    "params": """
        params: A model, or its parameters or parameter groups as in ``torch.optim``. A model
            also serves as ``model``.
        lr: The learning rate. A tensor on the GPU can be scheduled inside a CUDA graph.
    """,
    "decay": """
        weight_decay: Add ``weight_decay * w`` to the gradient, as an L2 penalty does.
        decoupled_weight_decay: Instead, multiply the weight by ``1 - lr * weight_decay``.
    """,
    "torch's options": """
        foreach: Accepted as in torch. It changes nothing.
        differentiable: Run torch's own step, which autograd can record. None of the options
            that fusedopt adds can be used with it.
    """,
    "options": """
        cautious_weight_decay: Decay only the elements that the step does not move away from zero
            (Chen et al., "Cautious Weight Decay", 2025). The decay must be decoupled.
        maximize: Follow the gradient uphill. Decay still shrinks the weights.
        fused: Let a ``GradScaler`` leave unscaling and skipping to the step, which then never
            waits for the GPU. On a CPU it also selects the compiled loops. On a GPU the update
            is fused either way.
        capturable: Needed for a CUDA graph only on the ``torch`` back end.
        model: The model that the parameters belong to. ``ema_decay`` then averages its buffers
            too, and errors give a parameter's name.
        max_grad_norm: Clip the gradients by their 2-norm over all groups, as
            ``clip_grad_norm_`` does. A norm that is not finite skips the step.
        process_group: The ranks that together hold one copy of the model, and so share that
            norm. DDP and FSDP2 need none.
        l1_decay: Add ``l1_decay * sign(w)`` to the gradient.
        l1_proximal: Instead, move each new weight towards zero by ``lr * l1_decay`` and stop
            there. This gives exact zeros.
        max_weight_norm: After the update, shrink each slice along dim 0 (a vector as a whole)
            to at most this 2-norm.
        ema_decay: Keep an exponential moving average of the weights with this decay, in fp32 or
            wider. ``ema_weights()`` swaps it in.
        rounding: How 16-bit weights and moments are stored. ``"stochastic"`` is right on
            average, and ``"nearest"`` loses updates below half the spacing. If it is not given,
            it follows a loaded checkpoint, as do the next two.
        master_weights: Keep each 16-bit weight to fp32 precision. It costs 2 more bytes for a
            bf16 element, and 4 for fp16.
        state_dtype: The moments' dtype: ``torch.float32``, ``torch.bfloat16``, ``torch.int8``
            or a name such as ``"int8"``. None means the weight's, but fp32 for fp16 weights
            and with ``master_weights``.
    """,
    "last options": """
        eps_inside_sqrt: Divide by ``sqrt(v + eps)`` and not by ``sqrt(v) + eps``. It changes
            Adagrad, RMSprop, Adam and AdamW. In the last two, ``v`` is then taken before its bias
            correction.
        **newer_torch_options: Options that a later torch has added to its class. They are
            accepted at their defaults, and raise otherwise.
    """,
}


def with_shared_arguments(cls: _Class) -> _Class:
    """Replace each "<name>" line of a class's docstring with that entry of `SHARED`."""

    def entry(line: re.Match[str]) -> str:
        return textwrap.indent(textwrap.dedent(SHARED[line[2]]).strip(), line[1])

    cls.__doc__ = re.sub(r"(?m)^( *)<(.+)>$", entry, inspect.cleandoc(cls.__doc__ or ""))
    return cls
