"""What LiteRT itself returns. It can abort at sizes that do not fit, so this runs in a worker."""

import numpy as np

from dltypes.errors import RunError
from dltypes.system.worker import Worker


def _run(path, feeds, kernels):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    runtime = Interpreter(str(path), experimental_op_resolver_type=OpResolverType[kernels])
    inputs = [(each["index"], feeds[each["name"]]) for each in runtime.get_input_details()]
    for index, x in inputs:
        runtime.resize_tensor_input(index, x.shape)
    runtime.allocate_tensors()
    for index, x in inputs:
        runtime.set_tensor(index, x)
    runtime.invoke()
    # It cannot return an empty tensor.
    return [
        runtime.get_tensor(each["index"]) if each["shape"].all() else np.zeros(each["shape"])
        for each in runtime.get_output_details()
    ]


class LiteRT(Worker):
    def __init__(self):
        super().__init__("LiteRT")

    def run(self, path, feeds, kernels="AUTO"):
        return self.call(_run, path, feeds, kernels)

    def shapes(self, path, feeds):
        """None if its own kernels refuse the inputs."""
        try:
            shapes = [x.shape for x in self.run(path, feeds, "BUILTIN_WITHOUT_DEFAULT_DELEGATES")]
        except RunError:
            self.release()
            return None
        return shapes
