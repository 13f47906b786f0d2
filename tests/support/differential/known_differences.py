"""The intended differences from onnxruntime. docs/migrating.md describes each kind."""

import re

_NAN = "where x0 has a NaN"
_FLOAT64 = r"on float64.*np\.float64"
_EMPTY = r"where (each dim \d+ is 0|x\d+ has shape \[(\d+, )*0\b|x\d+ is \[\])"
_DIFFERS = "the result.* differs in"

KNOWN_DIFFERENCES = {
    "NaN": {
        "ArgMax ArgMin ReduceMax ReduceMin MaxPool GlobalMaxPool MaxRoiPool Hardmax Normalizer Unique OneHot": _NAN,
        "LRN GRU LSTM GroupQueryAttention DFT Cast QuantizeLinear DynamicQuantizeLinear": _NAN,
        "DynamicQuantizeMatMul DynamicQuantizeLSTM DeformConv RoiAlign SVMClassifier": _NAN,
        "MoE QMoE MoEGroupRouter": _NAN,
        "Multinomial": "each row of log-probabilities needs a finite value",
        "Sign": r"np\.float16\(nan\) for",
        "Celu": r"alpha=0\.0.*\(nan\)",
        "LayerNormalization": r"\(inf\) for np\.float32\(nan\)",
    },
    "float64": {"Attention Gelu FastGelu QuickGelu GroupNormalization": _FLOAT64},
    "float16": {"QuantizeLinear": f"on float16.*{_DIFFERS}"},
    "float-to-integer overflow": {
        "Cast": r"(extremes|to=2\b).*np\.u?int\d+\(",
        "BlackmanWindow": r"output_datatype=2\).*np\.uint8",
    },
    "integer reductions": {"ReduceProd ReduceSumSquare ReduceMean": rf"on int64.*{_DIFFERS}.*\d{{19}}"},
    "random operators": {
        "Bernoulli Multinomial RandomUniform RandomUniformLike RandomNormal RandomNormalLike": _DIFFERS,
        "Dropout": r"(where x1 is omitted|at opset (7|10) .*result\[1\]).* differs in",
    },
    "TopK": {"TopK": f"sorted=(?!1).*{_DIFFERS}"},
    "NonZero": {"NonZero": r"has shape \(0, [01]\), not \(1, [01]\)"},
    "ConvTranspose": {
        "ConvTranspose ConvTransposeWithDynamicPads": "auto_pad='SAME_.*where each dim . is 1: the result.* has shape"
    },
    "Attention": {"Attention": f"where bool is int8: {_DIFFERS}"},
    "ScatterElements": {"ScatterElements": rf"reduction='mean'\) at opset 1[68].*{_DIFFERS}"},
    "uninitialized": {
        "Cast CastLike": f"where saturate is '(-|2).*{_DIFFERS}",
        "MatMulInteger DynamicQuantizeMatMul MatMulIntegerToFloat QAttention": f"{_EMPTY}.*{_DIFFERS}",
        "NonMaxSuppression": "the element count of its input .* must be at least 1, but is 0",
        "Concat QLinearConcat": "the inputs' sizes on axis",
        "WordConvEmbedding": r"a character index is|np\.float32\(0\.0\) for",
        "GroupQueryAttention": f"where it has 1 outputs: {_DIFFERS}|seqlens_k is \\d+, but must lie between"
        r"|sliding_window_cache=1.*where local_window_size is .*result\[[12]\].* np.float32\(0.0\) for",
    },
    "mismatched operands": {
        "Attention": "for this mask|of (nonpad_kv_seqlen|the keys|the values|past_key) and the size"
        "|must have (one rank|rank 1)",
        "RotaryEmbedding": "a multiple of a pair's size|twice the caches' width",
        "SkipLayerNormalization SkipSimplifiedLayerNormalization": "its input 'skip' has shape",
        "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss": "of the (labels|weights) and the size that it needs",
        "LinearRegressor LinearClassifier": "the numbers of features|intercepts, but|which do not fill",
        "OneHotEncoder TfIdfVectorizer": "but its keys are|'ngram_indexes' has",
        "DynamicQuantizeMatMul MatMulIntegerToFloat": r"where x[23] has shape \[1, .*has shape \(1, ",
        "QGemm": "both of the inputs 'y_scale' and 'y_zero'",
        "SplitToSequence": "its split must have rank 0 or 1",
        "STFT": "window must have rank 1",
        "Inverse": "the numbers of rows and of columns",
        "WordConvEmbedding": r"must have rank [24]|axis \d of the (filters|bias|character embeddings)",
        "ArgMax ArgMin": "outside a tensor of rank 0",
    },
    "nonpad_kv_seqlen": {"Attention": r"at opset 25 .*nonpad_kv_seqlen is -?\d+, but must lie between"},
    "invalid attribute values": {
        "Attention": "qk_matmul_output_mode is",
        "ScatterElements ScatterND NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss": "reduction .*must be one of",
        "LpPool GlobalLpPool": "p must be at least 1",
        "ReverseSequence": "pair of batch_axis and time_axis",
        "RoiAlign": "the pooled shape must be",
        "Resize": "nearest_mode is ''",
        "QLinearConv": "where pads is .*must fit the input's",
        "SVMRegressor": "where n_supports is '-",
        "CenterCropPad MelWeightMatrix": "must be at least [01], but is -1",
        "Constant": "one value attribute, but has 2",
        "MatMulNBits": "packed for one GPU kernel",
        "QMoE": "its quant_type is",
        "MoEGroupRouter": "for this top_k",
    },
    "an invalid node with an empty operand": {
        "CumSum CumProd Softmax LogSoftmax Hardmax": r"\b0[,\])].*is outside a tensor of rank",
        "ConvInteger QLinearConv": "a kernel's size must be at least 1, but is 0",
        "DFT MelWeightMatrix": "length'? must be at least 1, but is 0",
        "ArgMax ArgMin RoiAlign DynamicTimeWarping": "must be at least 1, but is 0",
        "MatMulIntegerToFloat": f"{_EMPTY}.*its input 'bias'",
        "GatherBlockQuantized CropAndResize": "outside axis 0 of size 0",
        "SplitToSequence": r"its split \[\] must",
        "GatherND": r"tensor\(0, .*batch_dims -\d+, which may not be negative",
        "Scaler": f"{_EMPTY}.*does not broadcast",
    },
    "classical models": {
        "LabelEncoder OneHotEncoder": f"where (keys|cats)_\\w+ is .*{_DIFFERS}",
        "Imputer": rf"where x0 has shape \[\d+, \d+, \d+\]: {_DIFFERS}",
        "TreeEnsembleClassifier": r"where class\w+ is .*the result\[0\] differs in",
    },
    "com.microsoft": {
        "FusedMatMul TransposeMatMul": rf"transA=1.*where x1 has shape \[\d+\]: {_DIFFERS}",
        "QMoE": f"block_size=32.*where x1[12] is omitted: {_DIFFERS}",
    },
}
"""For each kind, maps operators to a pattern that is searched in the text of a finding."""


def is_known_difference(op_type, finding):
    return any(
        op_type in op_types.split() and re.search(pattern, finding)
        for patterns in KNOWN_DIFFERENCES.values()
        for op_types, pattern in patterns.items()
    )
