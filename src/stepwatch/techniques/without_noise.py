"""Running a model with its noise held still, so that two runs can be compared."""

from typing import Any

from torch.overrides import TorchFunctionMode

DROPOUTS = {
    *("dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d"),
    *("alpha_dropout", "feature_alpha_dropout"),
}
# In each of these, the only float that can be passed by position is the dropout rate.
WITH_DROPOUT_INSIDE = {
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu"),
}
CONSTANTS = {
    **dict.fromkeys(("rand", "rand_like", "uniform_", "randn", "randn_like", "normal_"), 0.5),
    **dict.fromkeys(("bernoulli", "bernoulli_"), 1),
}


class WithoutNoise(TorchFunctionMode):
    """Skips dropout, and turns the usual random tensors into constants.

    One seed is not enough, since another shape or dtype draws other numbers from it.
    """

    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in DROPOUTS:
            return args[0] if args else kwargs["input"]
        if name in WITH_DROPOUT_INSIDE:
            args = tuple(0.0 if isinstance(each, float) else each for each in args)
            kwargs = {key: 0.0 if key == "dropout_p" else each for key, each in kwargs.items()}
        result = func(*args, **kwargs)
        if name in CONSTANTS:
            result.detach().fill_(CONSTANTS[name])
        elif name == "randint":
            has_low_and_high = len(args) > 1 and isinstance(args[1], int)
            result.fill_(args[0] if has_low_and_high else kwargs.get("low", 0))
        return result
