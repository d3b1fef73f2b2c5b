"""The update rules. Each returns the step to subtract from the weight, then its new moments."""

from collections.abc import Callable

from fusedopt.ops import (
    Value,
    lerp,
    matrix_shape,
    maximum,
    mean,
    minimum,
    norm,
    orthogonalize,
    sign,
    sqrt,
    where,
)
from fusedopt.optim.rule import Moment, Rule
from fusedopt.optim.rule_by_group import RuleByGroup

Results = tuple[Value | None, ...]


def _average_square(average: Value, x: Value, decay: Value) -> Value:
    return decay * average + (1 - decay) * x * x


def _root(square: Value, eps: Value, eps_inside_sqrt: bool) -> Value:
    return sqrt(square + eps) if eps_inside_sqrt else sqrt(square) + eps


def _downhill_part(update: Value, grad: Value) -> Value:
    """`caution`: the elements with the gradient's sign, divided by their share of the tensor."""
    downhill = update * grad > 0
    return where(downhill, update, 0.0) * (1 / maximum(mean(downhill), 1e-3))


def decays_cautiously(change: Value, weight: Value) -> Value:
    """Where cautious decay applies. The product of the numbers themselves could underflow."""
    return sign(change) * sign(weight) >= 0


def _corrected_rate(lr: Value, corrected_weight_decay: bool, max_lr_snapshot: Value) -> Value:
    """The factor on the decay. Corrected, it falls with the square of a scheduled `lr`."""
    return lr * lr / max_lr_snapshot if corrected_weight_decay else lr


def sgd(
    grad: Value,
    momentum_buffer: Value | None,
    *,
    lr: Value,
    momentum: Value,
    dampening: Value,
    nesterov: bool,
    first: Value,
) -> Results:
    """Follow the gradient, or a decaying sum of gradients that starts at the first one."""
    if momentum_buffer is None:
        return lr * grad, None
    added = where(dampening != 0, (1 - dampening) * grad, grad)  # saves a pass on a CPU
    momentum_buffer = where(first, grad, added + momentum * momentum_buffer)
    direction = grad + momentum * momentum_buffer if nesterov else momentum_buffer
    return lr * direction, momentum_buffer


def adagrad(
    grad: Value,
    sum: Value,
    *,
    lr: Value,
    lr_decay: Value,
    eps: Value,
    eps_inside_sqrt: bool,
    step: Value,
) -> Results:
    """Divide the gradient by the root of the sum of all its squares so far."""
    sum = sum + grad * grad
    return lr / (1 + (step - 1) * lr_decay) * grad / _root(sum, eps, eps_inside_sqrt), sum


def adadelta(
    grad: Value, square_avg: Value, acc_delta: Value, *, lr: Value, rho: Value, eps: Value
) -> Results:
    """Scale the gradient by the root mean square of recent steps over that of recent gradients."""
    square_avg = _average_square(square_avg, grad, rho)
    delta = sqrt((acc_delta + eps) / (square_avg + eps)) * grad
    return lr * delta, square_avg, _average_square(acc_delta, delta, rho)


def rmsprop(
    grad: Value,
    square_avg: Value,
    momentum_buffer: Value | None,
    grad_avg: Value | None,
    *,
    lr: Value,
    alpha: Value,
    eps: Value,
    momentum: Value,
    eps_inside_sqrt: bool,
    resolution: float,
) -> Results:
    """Divide the gradient by its running root mean square or, if centered, standard deviation."""
    spread = square_avg = _average_square(square_avg, grad, alpha)
    if grad_avg is not None:
        grad_avg = lerp(grad_avg, grad, 1 - alpha)
        spread = square_avg + -1 * grad_avg * grad_avg
        if resolution:  # narrow moments cannot show a smaller variance, and it could be negative
            spread = maximum(spread, resolution * square_avg)
    direction = grad / _root(spread, eps, eps_inside_sqrt)
    if momentum_buffer is not None:
        direction = momentum_buffer = direction + momentum * momentum_buffer
    return lr * direction, square_avg, momentum_buffer, grad_avg


def adam(
    grad: Value,
    exp_avg: Value,
    exp_avg_sq: Value,
    max_exp_avg_sq: Value | None,
    *,
    lr: Value,
    betas: tuple[Value, Value],
    eps: Value,
    eps_inside_sqrt: bool,
    step: Value,
) -> Results:
    """Divide a running mean of the gradient by its running root mean square, both unbiased."""
    beta1, beta2 = betas
    exp_avg = lerp(exp_avg, grad, 1 - beta1)
    square = exp_avg_sq = _average_square(exp_avg_sq, grad, beta2)
    if max_exp_avg_sq is not None:
        square = max_exp_avg_sq = maximum(max_exp_avg_sq, exp_avg_sq)
    # The root's bias correction moves to the per-tensor factors, which saves a pass on a CPU.
    correction = sqrt(1 - beta2**step)
    root = _root(square, eps if eps_inside_sqrt else eps * correction, eps_inside_sqrt)
    return lr * correction / (1 - beta1**step) * exp_avg / root, exp_avg, exp_avg_sq, max_exp_avg_sq


def lamb(
    grad: Value,
    exp_avg: Value,
    exp_avg_sq: Value,
    *,
    lr: Value,
    bias_correction: bool,
    betas: tuple[Value, Value],
    eps: Value,
    weight_decay: Value,
    grad_averaging: bool,
    trust_clip: bool,
    always_adapt: bool,
    caution: bool,
    decoupled_decay: bool,
    corrected_weight_decay: bool,
    max_lr_snapshot: Value,
    decoupled_weight_decay: bool,
    cautious_weight_decay: bool,
    weight: Value,
    step: Value,
) -> tuple[Value, Value, Value]:
    """Take Adam's direction, at a length that is in proportion to the weight's."""
    beta1, beta2 = betas
    exp_avg = lerp(exp_avg, grad, 1 - beta1) if grad_averaging else grad + beta1 * exp_avg
    exp_avg_sq = _average_square(exp_avg_sq, grad, beta2)
    root_correction = sqrt(1 - beta2**step) if bias_correction else 1.0
    scale = root_correction / (1 - beta1**step) if bias_correction else 1.0
    # The update is kept divided by `scale`, which saves a multiplication in each pass.
    update = exp_avg / (sqrt(exp_avg_sq) + eps * root_correction)
    if caution:
        update = _downhill_part(update, grad)

    decaying = weight
    if cautious_weight_decay:
        decaying = where(decays_cautiously(update, weight), weight, 0.0)
    shrinkage = None
    if decoupled_decay or decoupled_weight_decay:
        rate = _corrected_rate(lr, corrected_weight_decay, max_lr_snapshot)
        shrinkage = rate * weight_decay * decaying
        weight = weight - shrinkage
    else:
        update = update + weight_decay / scale * decaying

    weight_norm, update_norm = norm(weight), scale * norm(update)
    trust = where((weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1.0)
    if trust_clip:
        trust = minimum(trust, 1.0)
    if not always_adapt:
        trust = where(weight_decay != 0, trust, 1.0)
    change = lr * trust * scale * update
    return change if shrinkage is None else shrinkage + change, exp_avg, exp_avg_sq


def lion(
    grad: Value, exp_avg: Value, *, lr: Value, betas: tuple[Value, Value], caution: bool
) -> Results:
    """Step by the sign of a mean of the gradient that forgets faster than the one it keeps."""
    beta1, beta2 = betas
    direction = sign(lerp(exp_avg, grad, 1 - beta1))
    if caution:
        direction = _downhill_part(direction, grad)
    return lr * direction, lerp(exp_avg, grad, 1 - beta2)


# Muon's factor on `lr` for each `adjust_lr_fn`, from a matrix's rows and columns.
LR_ADJUSTMENTS: dict[str, Callable[[Value, Value], Value]] = {
    "original": lambda rows, columns: sqrt(maximum(rows / maximum(columns, 1), 1)),
    "match_rms_adamw": lambda rows, columns: 0.2 * sqrt(maximum(rows, columns)),
    "spectral_unclamped": lambda rows, columns: sqrt(rows / maximum(columns, 1)),
}


def muon(
    grad: Value,
    momentum_buffer: Value,
    *,
    lr: Value,
    momentum: Value,
    nesterov: bool,
    ns_coefficients: tuple[float, float, float],
    ns_steps: int,
    eps: float,
    adjust_lr_fn: str | None = None,
    flatten: bool | None = None,
) -> Results:
    """Step by the orthogonalized running mean of the gradient, scaled for the matrix's shape."""
    momentum_buffer = lerp(momentum_buffer, grad, 1 - momentum)
    direction = lerp(grad, momentum_buffer, momentum) if nesterov else momentum_buffer
    batched = None if flatten is None else not flatten
    direction = orthogonalize(
        direction, steps=ns_steps, coefficients=ns_coefficients, eps=eps, batched=batched
    )
    adjustment = LR_ADJUSTMENTS[adjust_lr_fn or "original"](*matrix_shape(batched))
    return lr * adjustment * direction, momentum_buffer


def _lr(*, lr: Value) -> Value:
    return lr


_SQUARES = Moment(squares=True)
SGD = Rule(sgd, {"momentum_buffer": Moment(when="momentum")}, counts_steps=False)
ADAGRAD = Rule(adagrad, {"sum": Moment(squares=True, initial="initial_accumulator_value")})
ADADELTA = Rule(adadelta, {"square_avg": _SQUARES, "acc_delta": _SQUARES})
RMSPROP = Rule(
    rmsprop,
    {
        "square_avg": _SQUARES,
        "momentum_buffer": Moment(when="momentum"),
        "grad_avg": Moment(relative_to="square_avg", when="centered"),
    },
)
ADAM = Rule(
    adam,
    {
        "exp_avg": Moment(relative_to="exp_avg_sq"),
        "exp_avg_sq": _SQUARES,
        "max_exp_avg_sq": Moment(squares=True, when="amsgrad"),
    },
)
LAMB = Rule(
    lamb,
    {"exp_avg": Moment(relative_to="exp_avg_sq"), "exp_avg_sq": _SQUARES},
    clip_eps=0.0,
    counts_idle_steps=True,
)
LION = Rule(lion, counts_steps=False, decay_rate=_corrected_rate)
MUON = RuleByGroup(
    "use_muon",
    on=Rule(muon, counts_steps=False, fixed=("ns_coefficients", "ns_steps", "eps"), decay_rate=_lr),
    off=Rule(adam, ADAM.declared, decay_rate=_lr),
)
