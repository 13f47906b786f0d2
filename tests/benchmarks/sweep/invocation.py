"""Runs a case's session through the call that its feeds need. `library` is tenonrt or onnxruntime."""

from functools import partial

from tests.benchmarks.sweep.operands import SparseMatrix


def create_run_function(library, session, case, feeds):
    """Returns a function from `feeds` to the outputs."""
    if case.shared_buffers:
        return partial(_run_with_binding, library, session, case.shared_buffers)
    if any(isinstance(value, SparseMatrix) for value in feeds.values()):
        values = {name: _convert_sparse_matrix(library, matrix) for name, matrix in feeds.items()}
        return lambda feeds: [output.numpy() for output in session.run_with_ort_values(None, values)]
    return partial(session.run, None)


def _convert_sparse_matrix(library, matrix):
    device = library.OrtDevice.make("cpu", 0)
    tensor = library.SparseTensor.sparse_coo_from_numpy(matrix.shape, matrix.values, matrix.coordinates, device)
    return library.OrtValue.ort_value_from_sparse_tensor(tensor)


def _run_with_binding(library, session, shared_buffers, feeds):
    values = {name: library.OrtValue.ortvalue_from_numpy(array.copy()) for name, array in feeds.items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        if output.name in shared_buffers:
            binding.bind_ortvalue_output(output.name, values[shared_buffers[output.name]])
        else:
            binding.bind_output(output.name)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()
