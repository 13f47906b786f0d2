"""Runs a script or a module as `python` would, with tenonrt in place of onnxruntime."""

import argparse
import os
import runpy
import sys

from tenonrt_compat import install


def main() -> None:
    parser = argparse.ArgumentParser("python -m tenonrt_compat", description=__doc__)
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is the name of a module")
    parser.add_argument("program", nargs=argparse.PARSER, help="a script or a module, and its arguments")
    arguments = parser.parse_args()
    sys.argv = sys.argv[len(sys.argv) - len(arguments.program) :]
    program = sys.argv[0]
    if arguments.is_module:
        install()
        runpy.run_module(program, run_name="__main__", alter_sys=True)
        return
    if not os.path.exists(program):
        parser.error(f"there is no script {program!r}; a module goes after -m")
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(program))
    install()
    runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    main()
