"""What a compared script reports of its training to `stepwatch compare`."""

from dataclasses import dataclass, field


@dataclass
class Work:
    """What went through the model in one step, and was reached by a backward pass."""

    samples: int = 0  # the first dimension of the first module's input
    tokens: int = 0  # in that input, without padding
    input_values: int = 0
    output_values: int = 0  # of the last module, apart from a loss
    modules: int = 0  # how many outermost ones there were
    loaded_samples: int = 0  # that came out of DataLoaders
    graph_values: int = 0  # in all the tensors of the autograd graph, where no module was seen


@dataclass
class Training:
    """One rank's run."""

    reached_limit: bool
    losses: list[float]  # each step's mean
    weights_are_finite: bool
    # These three are known only in a run that counts its work.
    work: list[Work] = field(default_factory=list)  # for each step
    trained_weights: int = 0  # that changed, and had a gradient in the second half of the run
    idle_optimizers: int = 0  # that stepped, and have none of those
