"""Image files, in the one format that is easily written out."""

import numpy as np

from tenonrt_testing import Sample

RGB_IMAGE = np.frombuffer(b"P6 2 1 255\n\x01\x02\x03\xff\x80\x00", np.uint8)
GREY_16_BIT_IMAGE = np.frombuffer(b"P5 2 1 65535\n\x80\x80\xff\xff", np.uint8)
POSTSCRIPT = np.frombuffer(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", np.uint8)

SAMPLES = [
    *(Sample("ImageDecoder", RGB_IMAGE, pixel_format=name) for name in ("RGB", "BGR", "Grayscale")),
    Sample("ImageDecoder", GREY_16_BIT_IMAGE, pixel_format="Grayscale").gives(
        [[[128], [255]]], because="pixels are uint8"
    ),
    *(
        Sample("ImageDecoder", stream).gives(np.zeros((0, 0, 3)), because="what cannot be decoded is an empty matrix")
        for stream in (RGB_IMAGE[:0], RGB_IMAGE[:-2], POSTSCRIPT)
    ),
    Sample("ImageDecoder", RGB_IMAGE, pixel_format="CMYK").refused("'CMYK'"),
]
