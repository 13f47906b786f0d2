"""Mutates a model in place: its attributes, initializers, wiring, or any field at all."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.integration.fuzz.values import FLOATS, TEXTS, draw_integer, mutate_array

_WORDS = "SAME_UPPER SAME_LOWER VALID linear cubic nearest reflect wrap max min mul reverse bidirectional SOFTMAX"
_INVALID_ATTRIBUTES = [1, 0.5, "x", [1], [0.5], ["x"], numpy_helper.from_array(np.ones(2))]


def mutate_model(rng, model):
    """An attempt that finds nothing to change does not count."""
    before = model.SerializeToString()
    mutations = [_mutate_attribute, _add_attribute, _mutate_tensor, _mutate_edge, mutate_any_field]
    while model.SerializeToString() == before:
        for mutation in rng.choices(mutations, [8, 4, 6, 3, 3], k=rng.choice([1, 1, 1, 2, 3])):
            mutation(rng, model)


def walk_messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for item in value if field.is_repeated else [value]:
                yield from walk_messages(item)


def _choose_message(rng, model, message_type):
    candidates = [item for item in walk_messages(model) if isinstance(item, message_type)]
    return rng.choice(candidates) if candidates else message_type()


def _mutate_attribute(rng, model):
    attribute = _choose_message(rng, model, onnx.AttributeProto)
    for field, _ in attribute.ListFields():
        if field.name in ("i", "f", "s", "ints", "floats", "strings"):
            _mutate_field(rng, attribute, field)


def _add_attribute(rng, model):
    """One that the schema knows, or else one of any type."""
    node = _choose_message(rng, model, onnx.NodeProto)
    if bytes in (type(node.op_type), type(node.domain)) or not onnx.defs.has(node.op_type, node.domain):
        return
    schema_attributes = onnx.defs.get_schema(node.op_type, node.domain).attributes
    names = sorted(schema_attributes.keys() - {item.name for item in node.attribute})
    if names:
        name = rng.choice(names)
        result = {
            "INT": draw_integer(rng, 1),
            "INTS": [draw_integer(rng, 1) if rng.random() < 0.5 else 1 for _ in range(rng.choice([1, 2, 2, 4]))],
            "FLOAT": rng.choice(FLOATS),
            "FLOATS": rng.choices(FLOATS, k=rng.randint(1, 3)),
            "STRING": rng.choice(_WORDS.split()),
        }
        value = result.get(schema_attributes[name].type.name, rng.choice(_INVALID_ATTRIBUTES))
        node.attribute.append(helper.make_attribute(name, value))


def _mutate_tensor(rng, model):
    tensor = _choose_message(rng, model, onnx.TensorProto)
    try:
        array = numpy_helper.to_array(tensor)
    except Exception:  # An earlier mutation has broken it.
        return
    tensor.CopyFrom(numpy_helper.from_array(mutate_array(rng, array), tensor.name))


def _mutate_edge(rng, model):
    names = ["", "stranger", *(value.name for value in (*model.graph.input, *model.graph.initializer))]
    node = _choose_message(rng, model, onnx.NodeProto)
    names += [name for item in model.graph.node for name in item.output]
    ports = rng.choice([node.input, node.input, node.output])
    index = rng.randint(0, len(ports))
    ports[index : index + rng.choice([0, 1, 1])] = rng.choices(names, k=rng.choice([0, 1, 1, 1]))


def mutate_any_field(rng, model):
    message = rng.choice(list(walk_messages(model)))
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present if present and rng.random() < 0.7 else list(message.DESCRIPTOR.fields))
    if rng.random() < 0.15:
        message.ClearField(field.name)
    else:
        _mutate_field(rng, message, field)


def _mutate_field(rng, message, field):
    value = getattr(message, field.name)
    if not field.is_repeated:
        if field.message_type:
            value.SetInParent()
        else:
            setattr(message, field.name, _mutate_scalar(rng, field, value))
    elif value and rng.random() < 0.2:
        del value[rng.choice([rng.randrange(len(value)), slice(None)])]
    elif field.message_type:
        value.append(rng.choice(value)) if value else value.add()
    elif value and rng.random() < 0.8:
        index = rng.randrange(len(value))
        value[index] = _mutate_scalar(rng, field, value[index])
    else:
        value.append(_mutate_scalar(rng, field, 0))


def _mutate_scalar(rng, field, old):
    if field.enum_type:
        return rng.choice(field.enum_type.values).number
    if field.type in (field.TYPE_STRING, field.TYPE_BYTES):
        text = rng.choice([*TEXTS, *_WORDS.split()])
        return text if field.type == field.TYPE_STRING else rng.choice([text.encode()] * 9 + [b"\xff"])
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return rng.choice(FLOATS)
    number = draw_integer(rng, old)
    if field.type == field.TYPE_INT32:
        return rng.choice([rng.randrange(28), max(-(2**31), min(number, 2**31 - 1))])
    return abs(number) if field.type == field.TYPE_UINT64 else number
