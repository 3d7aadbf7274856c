"""A transformer, a convolutional net that upsamples, and a recurrent net, in each framework."""

import numpy as np

# The inputs of each, and sizes that no conversion is compared at.
NETS = {
    "transformer": ("ids", "int32[batch, seq]", [(6, 9), (1, 17)]),
    "upsampler": ("image", "float32[batch, 3, h, w]", [(6, 3, 18, 26), (1, 3, 22, 6)]),
    "recurrent": ("steps", "float32[batch, seq, 5]", [(6, 9, 5), (1, 17, 5)]),
}


def unseen_inputs(net):
    random = np.random.default_rng(0)
    shapes = NETS[net][2]
    if net == "transformer":
        return [random.integers(0, 300, shape, np.int32) for shape in shapes]
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def in_torch(net):
    import torch
    from torch import nn

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = nn.Embedding(300, 16), nn.Parameter(torch.randn(48, 16))
            self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0, "gelu", batch_first=True)

        def forward(self, ids):
            return {"y": self.layer(self.words(ids) + self.places[: ids.shape[1]])}

    class Upsampler(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(
                nn.Conv2d(3, 8, 3, 2, 1),
                nn.BatchNorm2d(8),
                nn.ReLU(),
                nn.MaxPool2d(3, 1, 1),
                nn.Upsample(scale_factor=2, mode="bilinear"),
                nn.ConvTranspose2d(8, 4, 4, 2, 1),
                nn.Upsample(scale_factor=2),
            )

        def forward(self, image):
            return {"y": self.layers(image)}

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(5, 8, batch_first=True, bidirectional=True)
            self.gru = nn.GRU(16, 4, batch_first=True)

        def forward(self, steps):
            return {"y": self.gru(self.lstm(steps)[0])[0]}

    torch.manual_seed(0)
    classes = {"transformer": Transformer, "upsampler": Upsampler, "recurrent": Recurrent}
    return classes[net]().eval()


def in_jax(net):
    """A function of its one input, with its parameters bound."""
    import jax
    import jax.numpy as jnp
    from flax import linen as nn

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, ids):
            x = nn.Embed(300, 16)(ids) + jnp.sin(jnp.arange(ids.shape[1]))[:, None]
            x = nn.LayerNorm()(x + nn.SelfAttention(2)(x))
            return x + nn.Dense(16)(nn.gelu(nn.Dense(32)(x)))

    class Upsampler(nn.Module):
        @nn.compact
        def __call__(self, image):
            x = nn.relu(nn.Conv(8, (3, 3), 2, 1)(image.transpose(0, 2, 3, 1)))
            x = nn.ConvTranspose(4, (4, 4), (2, 2))(nn.max_pool(x, (3, 3), padding="SAME"))
            return jax.image.resize(x, (x.shape[0], 2 * x.shape[1], 2 * x.shape[2], 4), "nearest")

    class Recurrent(nn.Module):
        @nn.compact
        def __call__(self, steps):
            return nn.RNN(nn.GRUCell(4))(nn.RNN(nn.OptimizedLSTMCell(8))(steps))

    model = {"transformer": Transformer, "upsampler": Upsampler, "recurrent": Recurrent}[net]()
    variables = jax.jit(model.init)(jax.random.key(0), unseen_inputs(net)[0])
    return lambda x: {"y": model.apply(variables, x)}


def in_keras(net):
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    name = NETS[net][0]
    if net == "transformer":
        given = keras.Input((None,), dtype="int32", name=name)
        x = layers.Embedding(300, 16)(given)
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x))
        x = x + layers.Dense(16)(layers.Dense(32, "gelu")(x))
    elif net == "upsampler":
        given = keras.Input((3, None, None), name=name)
        x = layers.Conv2D(8, 3, 2, "same", activation="relu")(layers.Permute((2, 3, 1))(given))
        x = layers.MaxPooling2D(3, 1, "same")(layers.BatchNormalization()(x))
        x = layers.Conv2DTranspose(4, 4, 2, "same")(layers.UpSampling2D()(x))
    else:
        given = keras.Input((None, 5), name=name)
        x = layers.GRU(4, return_sequences=True)(layers.LSTM(8, return_sequences=True)(given))
    return keras.Model(given, {"y": x})


def write(net, framework, folder):
    """The file, and what its framework returns for the unseen inputs."""
    import dltypes

    (name, spec, _), inputs = NETS[net], unseen_inputs(net)
    if framework in ("torch", "onnx"):
        import torch

        from dltypes_torch.recurrence import dynamic_recurrence

        model = in_torch(net)
        with torch.no_grad():
            expected = [model(torch.from_numpy(x))["y"].numpy() for x in inputs]
        if framework == "onnx":
            path = folder / f"{net}.onnx"
            dltypes.convert_model(model, path, inputs={name: spec}, verify=False)
            return path, expected
        dims = enumerate(dltypes.spec(spec).shape)
        marks = {axis: torch.export.Dim.DYNAMIC for axis, dim in dims if not isinstance(dim, int)}
        with dynamic_recurrence():
            example = torch.from_numpy(inputs[0])[:3, :4]
            program = torch.export.export(model, (example.contiguous(),), dynamic_shapes=(marks,))
        torch.export.save(program, path := folder / f"{net}.pt2")
        return path, expected
    if framework == "jax":
        import jax

        from dltypes.core.identifiers import with_parameters

        function = in_jax(net)
        jitted = jax.jit(with_parameters(function, [name]))
        exported = jax.export.export(jitted)(dltypes.spec(spec).to("jax"))
        (path := folder / f"{net}.jaxexp").write_bytes(exported.serialize())
        return path, [np.asarray(jitted(x)["y"]) for x in inputs]
    model = in_keras(net)
    model.export(path := folder / f"{net}_saved", verbose=False)
    return path, [np.asarray(model(x)["y"]) for x in inputs]
