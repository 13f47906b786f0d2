"""The values of the 16 codes of each 4-bit format of bitsandbytes, for both its quantizers and its operators."""

_FP4_MAGNITUDES = tuple(magnitude / 12 for magnitude in (0, 0.0625, 8, 12, 4, 6, 2, 3))
FP4_CODEBOOK = (*_FP4_MAGNITUDES, *(-magnitude for magnitude in _FP4_MAGNITUDES))
"""The highest bit of a code is its sign."""
NF4_CODEBOOK = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
"""From "QLoRA: Efficient Finetuning of Quantized LLMs" (Dettmers et al., 2023), appendix E."""
