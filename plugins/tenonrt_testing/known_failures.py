"""The node cases that tenonrt fails. A listed case that passes fails its test until it is removed here."""

BORDERLINE_CASE = "test_attention_4d_causal_fp16_expanded"
"""The one listed case that may pass, depending on a provider's summation order."""

KNOWN_FAILURES: dict[str, str] = {
    BORDERLINE_CASE: (
        "Its Softmax was rounded to float16 after each step, and tenonrt's only at the end. "
        "Two of 192 results can then differ by just over the tolerance."
    ),
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts as padding what a window overhangs in ceil mode. PyTorch and onnxruntime do not, nor does tenonrt."
    ),
    **{
        f"test_bernoulli{variant}{form}": "It expects one particular draw, which its model does not determine."
        for variant in ("", "_double", "_seed")
        for form in ("", "_expanded")
    },
}
"""The reason for each, by the case's name."""
