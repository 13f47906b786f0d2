"""The function of the fused text operator. A cached plan needs it, so this module defines no operator."""

from collections.abc import Callable
from dataclasses import dataclass

from tenonrt.plugin import InvalidArgument
from tenonrt_ops.attributes import HostArray
from tenonrt_ops.text.ngram_counter import NgramCounter
from tenonrt_ops.text.word_normalizer import WordNormalizer


@dataclass
class TextVectorizer:
    """Maps each string to a row of counts. It speculates that the normalizer keeps every string, and there is one."""

    split: Callable[[str], list[str]]
    counter: NgramCounter
    normalize: WordNormalizer | None = None

    def vectorize_texts(self, x: HostArray) -> HostArray:
        texts = x.ravel().tolist()
        if self.normalize:
            texts = self.normalize(texts)
        if not texts or len(texts) != x.size:
            raise InvalidArgument("its input is empty or has a stop word, which changes the number of rows")
        rows = texts if self.split is list else map(self.split, texts)
        return self.counter.vectorize_rows(rows, len(texts))
