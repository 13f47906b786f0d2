import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Literal

import typer

import tenonrt_cuda
from tests.integration.gpu_check.parts import PARTS, Settings
from tests.integration.gpu_check.report import Row, report_failure

_TIME_LIMIT_SECONDS = 300
app = typer.Typer(add_completion=False)


def run_part(name, settings):
    start = time.monotonic()
    try:
        yield from PARTS[name](settings)
    except Exception as error:
        yield report_failure(f"the part '{name}'", error)
    duration = time.monotonic() - start
    yield Row(f"the part '{name}'", f"{duration:.0f} s", f"{_TIME_LIMIT_SECONDS} s", duration < _TIME_LIMIT_SECONDS)


def get_gpu_name():
    from cupy.cuda import runtime

    return runtime.getDeviceProperties(0)["name"].decode()


@app.command()
def check_gpu(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(PARTS)}. The default is all.")] = None,
    precision: Annotated[
        Literal["float16", "float32"], typer.Option(help="For BERT's and ResNet's times.")
    ] = "float16",
    model_directory: Annotated[Path | None, typer.Option(help="Keeps the exported models between checks.")] = None,
    dry: Annotated[bool, typer.Option(help="Try this script on a simulated GPU. Its figures mean nothing.")] = False,
):
    """Check the CUDA provider's results, speed and memory on an otherwise idle GPU. It fails if a row does."""
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", TENONRT_STRICT_COMPILE="1")
    unknown = set(parts or ()) - PARTS.keys()
    if unknown:
        raise typer.BadParameter(f"{sorted(unknown)} are not among the parts {list(PARTS)}")
    unavailable_reason = None if dry else tenonrt_cuda.find_unavailable_reason()
    if unavailable_reason:
        sys.exit(f"{unavailable_reason}.")
    print("A dry run, with no GPU." if dry else get_gpu_name())
    print("\n| check | actual | expected | passed |\n| --- | --- | --- | --- |")
    all_passed = True
    with tempfile.TemporaryDirectory() as temporary_directory:
        settings = Settings(model_directory or Path(temporary_directory), precision, dry)
        settings.model_directory.mkdir(parents=True, exist_ok=True)
        for name in parts or PARTS:
            for row in run_part(name, settings):
                print(row, flush=True)
                all_passed &= row.passed
    sys.exit(0 if all_passed or dry else 1)


if __name__ == "__main__":
    app()
