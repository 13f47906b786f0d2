"""Fuses StringNormalizer, Tokenizer and TfIdfVectorizer, so that no data-dependent shape lies between them."""

from functools import partial

from tenonrt.editing import bypass
from tenonrt.matching import RESHAPES, producer
from tenonrt.plugin import Array, InvalidArgument, Namespace, Node, Rewrite, TensorType, operator
from tenonrt_ops.internal.nodes import DOMAIN, add_internal_node, get_parameters
from tenonrt_ops.internal.text_vectorizer import TextVectorizer
from tenonrt_ops.text.strings import string_normalizer
from tenonrt_ops.text.tfidf import tfidf_vectorizer


def infer_vectorize_text_shape(x: TensorType, *, node: Node) -> TensorType:
    return TensorType("float32", [x.size, get_parameters(node).counter.output_size])


@operator(
    "VectorizeText",
    domain=DOMAIN,
    shape=infer_vectorize_text_shape,
    specialize=lambda x, *, node: partial(get_parameters(node).vectorize_texts),
)
def vectorize_text(xp: Namespace, x: Array, *, node: Node) -> Array:
    return xp.library.asarray(get_parameters(node).vectorize_texts(x))


def fuse_text_vectorizers(rewrite: Rewrite) -> bool:
    nodes = [node for node in map(rewrite.node, rewrite.model.graph) if node.operator is tfidf_vectorizer]
    changes = [_fuse_vectorizer(rewrite, node) for node in nodes]
    return any(changes)


def _fuse_vectorizer(rewrite: Rewrite, node: Node) -> bool:
    tokenizer = _find_tokenizer(rewrite, node)
    if tokenizer is None or not _can_fuse(tokenizer, node):
        return False
    vectorizer = TextVectorizer(tokenizer.prepared, node.prepared)
    first = tokenizer
    normalizer = producer(rewrite, tokenizer, 0, "StringNormalizer")
    if (
        normalizer
        and normalizer.operator is string_normalizer
        and normalizer.output_types[0]
        and normalizer.output_types[0].ndim == 1
    ):
        vectorizer.normalize = normalizer.prepared
        first = normalizer
    reshape = producer(rewrite, first, 0, *RESHAPES)
    if reshape and _preserves_size(reshape):
        first = reshape
    assert first.inputs[0] is not None
    return bypass(
        rewrite, node.source, add_internal_node(rewrite, node.source, "VectorizeText", [first.inputs[0]], vectorizer)
    )


def _find_tokenizer(rewrite: Rewrite, node: Node) -> Node | None:
    """Returns the Tokenizer before `node`, if each row of the input of `node` has the tokens of one string."""
    flatten = producer(rewrite, node, 0, "Flatten")
    if flatten and flatten.attributes["axis"] != 1:
        return None
    valid_row_shapes = [(), (1,)] if flatten else [()]
    tokens = (flatten or node).inputs[0]
    source = tokens.producer() if tokens else None
    if source is None or (source.domain, source.op_type) != ("com.microsoft", "Tokenizer"):
        return None
    tokenizer = rewrite.node(source)
    texts = tokenizer.input_types[0]
    return tokenizer if texts and texts.dtype == object and texts.ndim and texts.shape[1:] in valid_row_shapes else None


def _can_fuse(tokenizer: Node, vectorizer: Node) -> bool:
    """Whether both nodes are valid, and padding and marks change no count. Shape inference may have skipped both."""
    try:
        pool = vectorizer.prepared.pool
        has_splitter = tokenizer.operator and tokenizer.operator.prepare and callable(tokenizer.prepared)
    except InvalidArgument:
        return False
    if not has_splitter or pool.dtype != object:
        return False
    return not tokenizer.attributes["mark"] and tokenizer.attributes["pad_value"] not in pool.tolist()


def _preserves_size(reshape: Node) -> bool:
    """Whether `reshape` is valid for every size of its input, so that skipping it hides no error."""
    x = reshape.input_types[0]
    y = reshape.output_types[0]
    return x is not None and y is not None and x.size == y.size
