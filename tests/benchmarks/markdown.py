"""Prints the Markdown tables that docs/performance.md contains."""


def print_header(*headings, numeric_alignment="---"):
    """`numeric_alignment` is the delimiter cell of every column but the first."""
    print_row(*headings)
    print_row("---", *[numeric_alignment] * (len(headings) - 1))


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)
