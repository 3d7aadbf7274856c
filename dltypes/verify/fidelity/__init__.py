"""How near a narrow model's outputs are to its source's: by row, by channel and as logits."""

from dltypes.verify.fidelity.comparison import of_output, of_outputs, random_among
from dltypes.verify.fidelity.measures import Fidelity, OutputFidelity, total

__all__ = ["Fidelity", "OutputFidelity", "of_output", "of_outputs", "random_among", "total"]
