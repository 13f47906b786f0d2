"""`tenonrt demo`: classifies handwritten digits that were held out from training."""

import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from rich.columns import Columns
from rich.console import Console
from rich.panel import Panel

import tenonrt
from tenonrt_tools import demo

_SHADES = " ░▒▓█"
_RUN_COUNT = 21


def classify_digits(count: int) -> None:
    with np.load(demo.HELD_OUT_PATH) as held_out:
        images = demo.to_images(held_out["pixels"][:count])
        labels = held_out["labels"][:count]
    console = Console(highlight=False)
    with console.status("Loading the model"):
        session, load_ms = _measure_call(lambda: tenonrt.InferenceSession(demo.MODEL_PATH))
    runs = [_measure_call(lambda: session.run(None, {"images": images})[0]) for _ in range(_RUN_COUNT)]
    probabilities, first_run_ms = runs[0]
    later_run_ms = np.median([milliseconds for _, milliseconds in runs[1:]])
    correct_count = np.count_nonzero(probabilities.argmax(axis=1) == labels)

    console.print(Columns(map(_render_digit, images, probabilities, labels)))
    console.print(f"[bold]{correct_count} of {count} correct[/], on digits held out from training.")
    console.print(f"Loaded in {load_ms:.0f} ms. First run {first_run_ms:.3f} ms, later runs {later_run_ms:.3f} ms.")
    console.print("Digits by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.", style="dim")


def _measure_call[T](function: Callable[[], T]) -> tuple[T, float]:
    """Returns the result of `function`, and its duration in milliseconds."""
    start = time.perf_counter()
    result = function()
    return result, (time.perf_counter() - start) * 1e3


def _render_digit(image: NDArray[np.float32], probabilities: NDArray[np.float32], label: int) -> Panel:
    shade_indices = np.rint(image[0] * (len(_SHADES) - 1)).astype(int)
    lines = ["".join(2 * _SHADES[index] for index in row) for row in shade_indices]
    prediction = probabilities.argmax()
    is_correct = prediction == label
    return Panel(
        "\n".join(lines),
        title=f"[bold]{prediction}[/] ({probabilities[prediction]:.0%})",
        subtitle="correct" if is_correct else f"expected {label}",
        border_style="green" if is_correct else "red",
        padding=0,
    )
