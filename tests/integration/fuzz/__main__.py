"""`python -m tests.integration.fuzz --cases 100000 --seed 1`. It exits with 1 if it finds anything."""

import faulthandler
import gc
import os
import tempfile
from pathlib import Path
from typing import Annotated

import onnx
import typer

from tests.integration.fuzz.corpus import get_seed_corpus
from tests.integration.fuzz.outcomes import ACCEPTED, REFUSED, STOPPED
from tests.integration.fuzz.rounds import run_round
from tests.integration.fuzz.supervisor import fuzz, limit_memory

_OUTCOMES = ACCEPTED, REFUSED, STOPPED, "finding"


def main(
    cases: int = 100_000,
    seed: int = 0,
    replay: Annotated[int | None, typer.Option(help="Play only this round, and show its models and feeds.")] = None,
):
    if replay is not None:
        faulthandler.enable()
        with tempfile.TemporaryDirectory() as directory, limit_memory(directory):
            for case in run_round(seed, replay, Path(directory), _print_case):
                print(*case)
        return
    get_seed_corpus()  # Once, for all children.
    gc.freeze()
    counts = fuzz(
        seed,
        cases,
        lambda round_index, finding: print(f"round {round_index}: {ascii(finding[:400])[1:-1]}", flush=True),
    )
    print(f"\n| kind | {' | '.join(_OUTCOMES)} |\n|{' --- |' * (1 + len(_OUTCOMES))}")
    for case_type in sorted({case_type for case_type, _ in counts}):
        print(f"| {case_type} | {' | '.join(str(counts[case_type, outcome]) for outcome in _OUTCOMES)} |")
    print(f"\n{counts.total()} cases in {sum(os.times()[:4]):.0f} s of CPU time.")
    raise SystemExit(counts["any", "finding"] > 0)


def _print_case(item):
    print(onnx.printer.to_text(item) if isinstance(item, onnx.ModelProto) else ascii(item), flush=True)


if __name__ == "__main__":
    typer.run(main)
