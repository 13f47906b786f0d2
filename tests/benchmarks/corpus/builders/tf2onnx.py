"""Keras models with random weights, through tf2onnx. Their images have the channels last."""

import numpy as np

from tests.benchmarks.corpus.registry import register_model
from tests.benchmarks.corpus.samples import load_photographs, split_batch


def import_keras():
    import keras

    keras.utils.set_random_seed(0)
    return keras


def convert_keras_model(path, model, batch):
    import tensorflow
    import tf2onnx

    signature = [tensorflow.TensorSpec((None, *batch.shape[1:]), batch.dtype, name="x")]
    function = tensorflow.function(lambda x: model(x, training=False))
    tf2onnx.convert.from_function(function, signature, output_path=str(path))
    return split_batch(x=batch)


def convert_application(path, name, size):
    """Batch normalization's statistics come from the feeds, so that activations stay in a normal range."""
    keras = import_keras()
    model = getattr(keras.applications, name)(weights=None, input_shape=(size, size, 3), classifier_activation=None)
    images = np.stack(load_photographs(size, size)).astype(np.float32)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            layer.beta.assign(np.random.uniform(0, 0.5, layer.beta.shape))
    model(images, training=True)
    return convert_keras_model(path, model, images)


def generate_token_ids(length):
    """Each sequence ends with padding."""
    ids = np.random.default_rng(0).integers(1, 10000, (2, length), np.int32)
    ids[:, -length // 4 :] = 0
    return ids


@register_model("tensorflow")
def build_xception(path):
    return convert_application(path, "Xception", 160)


@register_model("tensorflow")
def build_mobilenet_v3(path):
    return convert_application(path, "MobileNetV3Small", 224)


@register_model("tensorflow")
def build_masked_gru(path):
    """A tagger. With a mask, each direction of the GRU becomes a Loop."""
    keras = import_keras()
    layers = [
        keras.layers.Embedding(10000, 64, mask_zero=True),
        keras.layers.Bidirectional(keras.layers.GRU(96, return_sequences=True)),
        keras.layers.Dense(17),
    ]
    return convert_keras_model(
        path, keras.Sequential([keras.Input((60,), dtype="int32"), *layers]), generate_token_ids(60)
    )


@register_model("tensorflow")
def build_text_cnn(path):
    keras = import_keras()
    ids = keras.Input((400,), dtype="int32")
    embeddings = keras.layers.Embedding(10000, 128)(ids)
    branches = [keras.layers.Conv1D(128, width, activation="relu")(embeddings) for width in (3, 4, 5)]
    features = keras.layers.concatenate([keras.layers.GlobalMaxPooling1D()(branch) for branch in branches])
    model = keras.Model(ids, keras.layers.Dense(5, activation="softmax")(features))
    return convert_keras_model(path, model, generate_token_ids(400))
