"""Fourier transforms, windows and filter banks."""

from onnx import TensorProto

from tenonrt_testing import Sample, tensor

WINDOWS = ["HannWindow", "HammingWindow", "BlackmanWindow"]
EXACT_SCALE = "the inverse is scaled by 1 / N, and not by the float32 that is nearest to it"

SAMPLES = [
    *(Sample("DFT", tensor(2, 7, parts)) for parts in (1, 2)),
    *(Sample("DFT", tensor(2, 7, parts), inverse=1).trusting("reference", because=EXACT_SCALE) for parts in (1, 2)),
    *(Sample("DFT", tensor(2, 6, 1), length, onesided=1) for length in (4, 9)),
    Sample("DFT", tensor(1, 5, 2), inverse=1, onesided=1),
    Sample("DFT", tensor(1, 4, 2), 7, inverse=1, onesided=1).trusting("reference", because=EXACT_SCALE),
    Sample("DFT", tensor(2, 3, 4, 2)),
    Sample("DFT", tensor(2, 3, 4, 2), None, -3),
    Sample("DFT", tensor(2, 3, 4, 1), axis=2),
    Sample("DFT", tensor(1, 4, 3)).refused("last axis"),
    Sample("DFT", tensor(1, 4, 1), onesided=1, inverse=1).refused("last axis"),
    Sample("DFT", tensor(1, 4, 1), None, -1).refused("axis -1 is the last"),
    Sample("DFT", tensor(1, 4, 1), 0).refused("length"),
    Sample("STFT", tensor(2, 19, 1), 3, tensor(6)),
    Sample("STFT", tensor(1, 16, 1), 4, None, 5, onesided=0),
    Sample("STFT", tensor(1, 12, 2), 2, tensor(4), 4, onesided=0),
    Sample("STFT", tensor(1, 4, 1), 1, tensor(5)).refused("signal's length"),
    Sample("STFT", tensor(1, 8, 1), 0, tensor(4)).refused("frame_step"),
    Sample("STFT", tensor(1, 8, 1), 1, tensor(4), 5).refused("frame_length"),
    *(Sample(op, size, periodic=periodic) for op in WINDOWS for size, periodic in [(8, 1), (7, 0), (1, 1)]),
    *(Sample(op, 5, output_datatype=TensorProto.DOUBLE).within(1e-6, 1e-6) for op in WINDOWS),
    *(Sample(op, -1).refused("size") for op in WINDOWS),
    Sample("HammingWindow", 6, alpha=0.6, beta=0.4),
    Sample("MelWeightMatrix", 8, 64, 8192, 0, 4096),
    Sample("MelWeightMatrix", 40, 401, 16000, 20, 7680, output_datatype=TensorProto.DOUBLE),
    Sample("MelWeightMatrix", 8, 64, 8192, 0, 8192).refused("half the sample rate"),
    Sample("MelWeightMatrix", 8, 64, 0, 0, 0).refused("sample_rate"),
]
