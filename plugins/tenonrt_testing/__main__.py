"""`python -m tenonrt_testing`: the share of node cases that pass, and the generated pages of the docs."""

from typing import Annotated

import typer

from tenonrt_testing.namespace_page import generate_namespace_page
from tenonrt_testing.node_cases import CPU, REFERENCE, collect_failures, node_cases, without_fallback
from tenonrt_testing.operator_page import generate_operator_page

app = typer.Typer(add_completion=False)


@app.command()
def shares(
    verbose: Annotated[bool, typer.Option(help="Also print each case that fails, with its error.")] = False,
) -> None:
    """Run all of ONNX's node cases on the reference provider, and on the CPU provider with and without fallback."""
    cases = node_cases()
    for title, provider, options in [
        (REFERENCE, REFERENCE, None),
        (CPU, CPU, None),
        (f"{CPU}, fallback off", CPU, without_fallback()),
    ]:
        failed = collect_failures(cases, provider, options)
        passed = len(cases) - len(failed)
        print(f"{title}: {passed} of {len(cases)} ({passed / len(cases):.1%})", flush=True)
        for name, error in failed.items() if verbose else ():
            print(f"  {name}: {error}")


@app.command()
def page() -> None:
    """Print docs/operators.md."""
    print(generate_operator_page(), end="")


@app.command()
def namespace() -> None:
    """Print docs/namespace.md."""
    print(generate_namespace_page(), end="")


app()
