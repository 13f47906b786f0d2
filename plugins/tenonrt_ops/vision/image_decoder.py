"""Decoding image files, with Pillow."""

import io

from tenonrt import errors
from tenonrt.plugin import Array, Namespace, TensorType, operator, require_choice, unknown_dim
from tenonrt_ops.operands import require_rank

_CHANNEL_COUNTS = {"RGB": 3, "BGR": 3, "Grayscale": 1}
_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
"""Only the formats that ONNX lists: Pillow decodes some others by running external programs."""


def infer_image_shape(encoded_stream: TensorType, *, pixel_format: str) -> TensorType:
    require_rank(encoded_stream, 1, "encoded_stream")
    require_choice("pixel_format", pixel_format, _CHANNEL_COUNTS)
    return TensorType("uint8", [unknown_dim(), unknown_dim(), _CHANNEL_COUNTS[pixel_format]])


@operator("ImageDecoder", since=20, shape=infer_image_shape)
def image_decoder(xp: Namespace, encoded_stream: Array, *, pixel_format: str) -> Array:
    np = xp.library
    try:
        from PIL import Image
    except ImportError:
        raise errors.NotImplemented("it needs Pillow. Install tenonrt[image].") from None
    try:
        with Image.open(io.BytesIO(encoded_stream.tobytes()), formats=_FORMATS) as image:
            # Pillow would clip 16-bit grayscale to 255, although it scales 16-bit color.
            image_8_bit = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if image.mode[0] == "I" else image
            pixels = np.atleast_3d(np.asarray(image_8_bit.convert("L" if pixel_format == "Grayscale" else "RGB")))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        # The specification requires an empty image for any decoding failure.
        return np.zeros((0, 0, _CHANNEL_COUNTS[pixel_format]), np.uint8)
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
