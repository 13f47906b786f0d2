// A library for onnxruntime's C API that needs no onnxruntime header: slots.h numbers the functions in OrtApi.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "slots.h"

using Handle = void*;
using Shape = std::vector<int64_t>;
enum { ANY = 0, FLOAT = 1, INT64 = 7, STRING = 8 };
enum { REQUIRED, OPTIONAL, VARIADIC };
static void** api;

template <class... A> Handle call_api(Slot slot, A... a) { return reinterpret_cast<Handle (*)(A...)>(api[slot])(a...); }

template <class... A> void call_checked(Slot slot, A... a) {
  if (Handle status = call_api(slot, a...)) {
    std::string message = static_cast<const char*>(call_api(GetErrorMessage, status));
    call_api(ReleaseStatus, status);
    throw std::runtime_error(message);
  }
}

template <class T, class... A> T get(Slot slot, A... a) {
  T out{};
  call_checked(slot, a..., &out);
  return out;
}

template <class T, class... A> std::vector<T> get_array(Slot slot, A... a) {
  size_t size = get<size_t>(slot, a..., nullptr);
  std::vector<T> out(size);
  call_checked(slot, a..., out.data(), &size);
  return out;
}

Shape get_shape(Handle value) {
  Handle info = get<Handle>(GetTensorTypeAndShape, value);
  Shape shape(get<size_t>(GetDimensionsCount, info));
  call_checked(GetDimensions, info, shape.data(), shape.size());
  call_api(ReleaseTensorTypeAndShapeInfo, info);
  return shape;
}

size_t get_element_count(Handle value) {
  Handle type = get<Handle>(GetTypeInfo, value);
  size_t count = get<size_t>(GetTensorShapeElementCount, get<Handle>(CastTypeInfoToTensorInfo, type));
  call_api(ReleaseTypeInfo, type);
  return count;
}

template <class T> T* get_data(Handle value) { return get<T*>(GetTensorMutableData, value); }
Handle get_input(Handle context, size_t i) { return get<Handle>(KernelContext_GetInput, context, i); }
Handle get_output(Handle context, Shape shape) {
  return get<Handle>(KernelContext_GetOutput, context, size_t{0}, shape.data(), shape.size());
}

struct FormalParameter { int type, characteristic; };
struct Kernel { const struct Op* op; Handle info; };
static int64_t live_kernel_count;

struct Op {
  uint32_t version;
  void* methods[25];
  const char* name;
  std::vector<FormalParameter> inputs;
  int output_type;
  void (*compute)(Handle info, Handle context);
  int first, last;
  const char* provider;
};

Kernel* create(const Op* op, Handle, Handle info) {
  if (!strcmp(op->name, "RequiresAttribute")) get<float>(KernelInfoGetAttribute_float, info, "needed");
  ++live_kernel_count;
  return new Kernel{op, get<Handle>(CopyKernelInfo, info)};
}

void compute(Kernel* kernel, Handle context) { kernel->op->compute(kernel->info, context); }

Handle compute_v2(Kernel* kernel, Handle context) try {
  compute(kernel, context);
  return nullptr;
} catch (const std::exception& error) {
  return call_api(CreateStatus, 2, error.what());
}

Op* define_op(uint32_t version, const char* name, std::vector<FormalParameter> inputs, int output_type, void (*body)(Handle, Handle),
              int first = 1, int last = 1000, const char* provider = nullptr) {
  bool v2 = version >= 16;
  return new Op{version, {
    v2 ? nullptr : (void*)create,
    (void*)+[](Op* op) { return op->name; },
    (void*)+[](Op* op) { return op->provider; },
    (void*)+[](Op* op, size_t i) { return op->inputs[i].type; },
    (void*)+[](Op* op) { return op->inputs.size(); },
    (void*)+[](Op* op) { return op->output_type; },
    (void*)+[]() { return size_t{1}; },
    v2 ? nullptr : (void*)compute,
    (void*)+[](Kernel* kernel) {
      --live_kernel_count;
      call_api(ReleaseKernelInfo, kernel->info);
      delete kernel;
    },
    (void*)+[](Op* op, size_t i) { return op->inputs[i].characteristic; },
    (void*)+[]() { return 0; },
    (void*)+[]() { return 0; },
    (void*)+[]() { return 1; },
    (void*)+[]() { return 1; },
    (void*)+[]() { return 1; },
    (void*)+[]() { return 1; },
    (void*)+[](Op* op, Handle, Handle info, Kernel** out) -> Handle {
      *out = create(op, nullptr, info);
      return nullptr;
    },
    (void*)compute_v2,
    nullptr,
    (void*)+[](Op* op) { return op->first; },
    (void*)+[](Op* op) { return op->last; },
  }, name, inputs, output_type, body, first, last, provider};
}

template <class T, int factor> void sum_inputs(Handle, Handle context) {
  Handle first = get_input(context, 0);
  struct Work { std::vector<T*> inputs; T* out; } work{{}, get_data<T>(get_output(context, get_shape(first)))};
  for (size_t i = 0; i < get<size_t>(KernelContext_GetInputCount, context); ++i)
    if (Handle operand = get_input(context, i)) work.inputs.push_back(get_data<T>(operand));
  auto compute_element = +[](Work* work, size_t i) {
    work->out[i] = 0;
    for (T* operand : work->inputs) work->out[i] += factor * operand[i];
  };
  call_checked(KernelContext_ParallelFor, context, compute_element, get_element_count(first), size_t{0}, &work);
}

void describe(Handle info, Handle context) {
  Handle allocator = get<Handle>(GetAllocatorWithDefaultOptions);
  Handle constant = nullptr;
  Handle table = get<Handle>(KernelInfoGetAttribute_tensor, info, "table", allocator);
  Handle type = get<Handle>(KernelInfo_GetInputTypeInfo, info, size_t{0});
  int is_constant = 0;
  call_checked(KernelInfoGetConstantInput_tensor, info, size_t{1}, &is_constant, &constant);
  std::vector<std::string> properties{
    get_array<char>(KernelInfo_GetNodeName, info).data(),
    get_array<char>(KernelInfo_GetInputName, info, size_t{0}).data(),
    get_array<char>(KernelInfo_GetOutputName, info, size_t{0}).data(),
    get_array<char>(KernelInfoGetAttribute_string, info, "text").data(),
    std::to_string(get<size_t>(KernelInfo_GetInputCount, info)),
    std::to_string(get<size_t>(KernelInfo_GetOutputCount, info)),
    std::to_string(get<int>(GetTensorElementType, get<Handle>(CastTypeInfoToTensorInfo, type))),
    std::to_string(get<int64_t>(KernelInfoGetAttribute_int64, info, "count")),
    std::to_string(get<float>(KernelInfoGetAttribute_float, info, "gain")),
    std::to_string(get_array<int64_t>(KernelInfoGetAttributeArray_int64, info, "sizes").at(1)),
    std::to_string(get_array<float>(KernelInfoGetAttributeArray_float, info, "gains").at(1)),
    std::to_string(get_data<float>(table)[1]),
    is_constant ? std::to_string(get_data<float>(constant)[0]) : "fed",
    get<const char*>(MemoryInfoGetName, get<Handle>(GetTensorMemoryInfo, get_input(context, 0))),
  };
  call_api(ReleaseValue, table);
  call_api(ReleaseTypeInfo, type);
  Handle out = get_output(context, {int64_t(properties.size())});
  for (size_t i = 0; i < properties.size(); ++i) call_checked(FillStringTensorElement, out, properties[i].c_str(), i);
  call_checked(Logger_LogMessage, get<Handle>(KernelContext_GetLogger, context), 2, "100%s described", "tiny.cpp", 1, "describe");
}

void reverse(Handle, Handle context) {
  Handle x = get_input(context, 0);
  Handle out = get_output(context, get_shape(x));
  Handle memory = get<Handle>(CreateCpuMemoryInfo, 0, 0);
  Handle allocator = get<Handle>(GetAllocatorWithDefaultOptions);
  for (size_t i = 0; i < get_element_count(x); ++i) {
    size_t length = get<size_t>(GetStringTensorElementLength, x, i);
    int64_t size = length + 1;
    char* text = get<char*>(AllocatorAlloc, allocator, size);
    Handle view = get<Handle>(CreateTensorWithDataAsOrtValue, memory, text, size, &size, size_t{1}, 2);
    call_checked(GetStringTensorElement, x, length, i, get_data<char>(view));
    std::reverse_copy(text, text + length, get<char*>(GetResizedStringTensorElementBuffer, out, i, length));
    call_api(ReleaseValue, view);
    call_checked(AllocatorFree, allocator, text);
  }
  call_api(ReleaseMemoryInfo, memory);
}

void inject_failure(Handle, Handle context) {
  switch (*get_data<int64_t>(get_input(context, 0))) {
    case 0: *get_data<int64_t>(get_output(context, {})) = live_kernel_count; return;
    case 1: throw std::runtime_error("thrown on purpose");
    case 2: throw 7;
    case 3: get<Handle>(CreateRunOptions); return;
    case 4: call_api(GetTrainingApi, 1); get_output(context, {}); return;
    case 5: get<Handle>(Slot(600)); return;
    case 6: return;
    case 7: get_output(context, {-1}); return;
    case 8: get_output(context, {int64_t{1} << 60}); return;
    case 9: get_shape(nullptr); return;
  }
}

static int64_t (*callback)(int64_t);
extern "C" void set_callback(int64_t (*function)(int64_t)) { callback = function; }

void invoke_callback(Handle, Handle context) {
  if (!callback) throw std::runtime_error("no callback is set in this copy of the library");
  int64_t result = callback(*get_data<int64_t>(get_input(context, 0)));
  *get_data<int64_t>(get_output(context, {})) = result;
}

static struct Owner {
  std::vector<Handle> domains;
  ~Owner() { for (Handle domain : domains) call_api(ReleaseCustomOpDomain, domain); }
} owner;

extern "C" Handle RegisterCustomOps(Handle options, void** base) {
  api = reinterpret_cast<void** (*)(uint32_t)>(base[0])(17);
  static Op* ops[] = {
    define_op(8, "Add", {{FLOAT}, {FLOAT, OPTIONAL}, {FLOAT, OPTIONAL}}, FLOAT, sum_inputs<float, 1>),
    define_op(14, "Sum", {{ANY, VARIADIC}}, ANY, sum_inputs<float, 1>),
    define_op(17, "Typed", {{FLOAT}}, FLOAT, sum_inputs<float, 2>),
    define_op(17, "Typed", {{INT64}}, INT64, sum_inputs<int64_t, 3>),
    define_op(17, "Versioned", {{FLOAT}}, FLOAT, sum_inputs<float, 4>, 1, 2),
    define_op(17, "Versioned", {{FLOAT}}, FLOAT, sum_inputs<float, 5>, 3, 4),
    define_op(17, "Describe", {{FLOAT}, {FLOAT}}, STRING, describe),
    define_op(17, "Reverse", {{STRING}}, STRING, reverse),
    define_op(1, "Throwing", {{INT64}}, INT64, inject_failure),
    define_op(17, "Reporting", {{INT64}}, INT64, inject_failure),
    define_op(17, "Callback", {{INT64}}, INT64, invoke_callback),
    define_op(1, "RequiresAttribute", {{FLOAT}}, FLOAT, sum_inputs<float, 1>),
    define_op(17, "CudaOnly", {{FLOAT}}, FLOAT, sum_inputs<float, 1>, 1, 1000, "CUDAExecutionProvider"),
  };
  owner.domains.push_back(get<Handle>(CreateCustomOpDomain, "local"));
  for (Op* op : ops) call_checked(CustomOpDomain_Add, owner.domains.back(), op);
  return call_api(AddCustomOpDomain, options, owner.domains.back());
}
