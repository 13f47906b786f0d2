"""Random feeds for the cases. A case is a serialized model and a list of feeds, one for each run."""

from tests.support.compiler import build_model, generate_floats


def generate_feeds(input_names, *shapes_by_run):
    """`input_names` are separated by spaces, and each run has a shape for each of them."""
    return [
        {
            name: generate_floats(*shape, seed=seed)
            for seed, (name, shape) in enumerate(zip(input_names.split(), shapes))
        }
        for shapes in shapes_by_run
    ]


def build_single_input_case(body, *shapes, declared="a,b,c"):
    """A graph from `x`, whose declared dims are `declared`, to `y`, with one run for each of `shapes`."""
    source = build_model(f"(float[{declared}] x) => (float[] y) {body}")
    return source, generate_feeds("x", *([shape] for shape in shapes))
