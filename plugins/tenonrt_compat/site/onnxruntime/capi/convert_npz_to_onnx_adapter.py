"""Converts the arrays of an .npz file to an adapter file."""

import argparse
import os

import numpy as np

from tenonrt import AdapterFormat, OrtValue


def export_lora_parameters(
    npz_file_path: os.PathLike[str], adapter_version: int, model_version: int, output_file_path: os.PathLike[str]
) -> None:
    adapter = AdapterFormat()
    with np.load(npz_file_path) as arrays:
        adapter.set_parameters({name: OrtValue.ortvalue_from_numpy(arrays[name]) for name in arrays.files})
    adapter.set_adapter_version(adapter_version)
    adapter.set_model_version(model_version)
    adapter.export_adapter(output_file_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--npz_file_path", "--output_file_path"):
        parser.add_argument(name, required=True)
    for name in ("--adapter_version", "--model_version"):
        parser.add_argument(name, required=True, type=int)
    export_lora_parameters(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
