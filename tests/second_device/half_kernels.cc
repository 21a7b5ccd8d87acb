// Gives the plug-in float16 and bfloat16 kernels, so that mixed precision really runs on it.
//
// Each kernel widens its inputs, runs the CPU's float32 kernel, and rounds the results to the nearest value. That is
// what a GPU does, apart from the order of its sums.
//
// One function serves every op. Dygraph calls a kernel with its C++ signature, in which each tensor is a pointer, and
// the list of the kernel's arguments says where those are. Integers and pointers are passed apart from floating-point
// numbers on x86-64 and Arm64, so the function takes enough of both kinds and hands on what it does not need.
#include "half_kernels.h"

#include <cstring>
#include <deque>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"
#include "paddle/utils/optional.h"

namespace {

using phi::DataType;
using phi::DenseTensor;

// Each op also gets its "_grad" kernel, if it has one.
const char kOps[] =
    "matmul linear_v2 conv2d batch_norm layer_norm pool2d embedding dropout softmax log_softmax "
    "cross_entropy_with_softmax add add_n subtract multiply divide scale pow square sqrt rsqrt exp log tanh sigmoid "
    "relu gelu silu abs clip maximum minimum mean mean_all sum max where "
    "sgd momentum adam adamw check_finite_and_unscale squared_l2_norm";
constexpr int kMaxKernels = 128;
constexpr int kWords = 32;

struct Source {
  std::string op;
  phi::Kernel cpu;
};
std::vector<Source> sources;

bool IsHalf(DataType type) { return type == DataType::FLOAT16 || type == DataType::BFLOAT16; }

float FromBfloat16(uint16_t half) {
  const uint32_t bits = uint32_t{half} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

uint16_t ToBfloat16(float value) {
  if (value != value) return 0x7FC0;
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Paddle 2.6 is built with oneDNN, which makes a tensor larger than the headers say here.
template <typename T>
struct WithRoom {
  T value;
  char room[1024];
};

// The float32 copies on the CPU that one call works with.
class Call {
 public:
  explicit Call(const phi::DeviceContext& card)
      : card_(card), cpu_(*phi::DeviceContextPool::Instance().Get(phi::CPUPlace())) {}

  const phi::DeviceContext& cpu() const { return cpu_; }

  void* Input(const std::type_index& type, void* argument) {
    if (type == typeid(const DenseTensor&)) return Widened(*static_cast<DenseTensor*>(argument));
    if (type == typeid(const paddle::optional<DenseTensor>&)) {
      const auto& given = *static_cast<paddle::optional<DenseTensor>*>(argument);
      if (!given) return argument;
      auto& copy = optionals_.emplace_back().value;
      copy = *Widened(*given);
      return &copy;
    }
    auto& list = lists_.emplace_back();
    for (DenseTensor* each : *static_cast<std::vector<DenseTensor*>*>(argument)) list.push_back(Widened(*each));
    return &list;
  }

  void* Output(const std::type_index& type, void* argument) {
    if (type == typeid(DenseTensor*)) return StandIn(static_cast<DenseTensor*>(argument));
    auto& list = lists_.emplace_back();
    for (DenseTensor* each : *static_cast<std::vector<DenseTensor*>*>(argument)) list.push_back(StandIn(each));
    return &list;
  }

  void AlsoWrite(DenseTensor* result, DenseTensor* out) { outputs_.emplace_back(result, out); }

  void WriteOutputs() {
    for (auto [result, out] : outputs_) {
      out->Resize(result->dims());
      if (!result->initialized()) continue;
      void* to = card_.Alloc(out, IsHalf(out->dtype()) ? out->dtype() : result->dtype());
      for (int64_t i = 0; out->dtype() == DataType::FLOAT16 && i < out->numel(); ++i) {
        static_cast<_Float16*>(to)[i] = result->data<float>()[i];
      }
      for (int64_t i = 0; out->dtype() == DataType::BFLOAT16 && i < out->numel(); ++i) {
        static_cast<uint16_t*>(to)[i] = ToBfloat16(result->data<float>()[i]);
      }
      if (!IsHalf(out->dtype())) std::memcpy(to, result->data(), out->numel() * phi::SizeOf(out->dtype()));
    }
  }

 private:
  DenseTensor* Like(const DenseTensor& tensor) {
    DenseTensor& copy = tensors_.emplace_back().value;
    phi::DenseTensorMeta meta(IsHalf(tensor.dtype()) ? DataType::FLOAT32 : tensor.dtype(), tensor.dims());
    if (meta.valid()) copy.set_meta(meta);
    return &copy;
  }

  DenseTensor* Widened(const DenseTensor& tensor) {
    DenseTensor* copy = Like(tensor);
    if (!tensor.initialized()) return copy;  // a gradient's kernel may need only the shape
    void* to = cpu_.Alloc(copy, copy->dtype());
    for (int64_t i = 0; tensor.dtype() == DataType::FLOAT16 && i < tensor.numel(); ++i) {
      static_cast<float*>(to)[i] = static_cast<const _Float16*>(tensor.data())[i];
    }
    for (int64_t i = 0; tensor.dtype() == DataType::BFLOAT16 && i < tensor.numel(); ++i) {
      static_cast<float*>(to)[i] = FromBfloat16(static_cast<const uint16_t*>(tensor.data())[i]);
    }
    if (!IsHalf(tensor.dtype())) std::memcpy(to, tensor.data(), tensor.numel() * phi::SizeOf(tensor.dtype()));
    return copy;
  }

  // An output that is also an input keeps its values, since a kernel may leave it as it is.
  DenseTensor* StandIn(DenseTensor* out) {
    if (!out) return nullptr;
    outputs_.emplace_back(Widened(*out), out);
    return outputs_.back().first;
  }

  const phi::DeviceContext& card_;
  const phi::DeviceContext& cpu_;
  std::deque<WithRoom<DenseTensor>> tensors_;
  std::deque<WithRoom<paddle::optional<DenseTensor>>> optionals_;
  std::deque<std::vector<DenseTensor*>> lists_;
  std::vector<std::pair<DenseTensor*, DenseTensor*>> outputs_;
};

// The CPU's optimizers ignore master weights. So update the master in place of the weight, and write both from it.
void UseMasterWeight(const std::string& op, void** inputs, size_t input_count, void** outputs,
                     DenseTensor* master_out, Call* call) {
  const bool is_adam = op == "adam" || op == "adamw";
  auto& master = *static_cast<paddle::optional<DenseTensor>*>(inputs[input_count - 1 - is_adam]);
  if (!master) return;
  inputs[0] = &*master;
  call->AlsoWrite(static_cast<DenseTensor*>(outputs[0]), master_out);
}

template <size_t>
using Word = void*;
template <size_t>
using Real = double;

template <size_t... W, size_t... R>
void Run(const Source& source, void* (&words)[kWords], double (&reals)[8], std::index_sequence<W...>,
         std::index_sequence<R...>) {
  const auto& arguments = source.cpu.args_def();
  Call call(*static_cast<phi::DeviceContext*>(words[0]));
  words[0] = const_cast<phi::DeviceContext*>(&call.cpu());
  void** inputs = words + 1;
  void** next = inputs;
  for (const auto& input : arguments.input_defs()) {
    *next = call.Input(input.type_index, *next);
    ++next;
  }
  for (const auto& attribute : arguments.attribute_defs()) {
    const auto type = attribute.type_index;
    next += type != phi::AttributeType::FLOAT32 && type != phi::AttributeType::FLOAT64;
  }
  void** outputs = next;
  auto* last_output = static_cast<DenseTensor*>(outputs[arguments.output_defs().size() - 1]);
  for (const auto& output : arguments.output_defs()) {
    *next = call.Output(output.type_index, *next);
    ++next;
  }
  if (source.op == "sgd" || source.op == "momentum" || source.op == "adam" || source.op == "adamw") {
    UseMasterWeight(source.op, inputs, arguments.input_defs().size(), outputs, last_output, &call);
  }
  source.cpu.GetVariadicKernelFn<void (*)(Word<W>..., Real<R>...)>()(words[W]..., reals[R]...);
  call.WriteOutputs();
}

template <size_t N, typename Words, typename Reals>
struct Entry;

template <size_t N, size_t... W, size_t... R>
struct Entry<N, std::index_sequence<W...>, std::index_sequence<R...>> {
  static void Kernel(Word<W>... given_words, Real<R>... given_reals) {
    void* words[] = {given_words...};
    double reals[] = {given_reals...};
    Run(sources[N], words, reals, std::index_sequence<W...>(), std::index_sequence<R...>());
  }
};

template <size_t... N>
std::vector<void*> Entries(std::index_sequence<N...>) {
  return {reinterpret_cast<void*>(Entry<N, std::make_index_sequence<kWords>, std::make_index_sequence<8>>::Kernel)...};
}

// A GradScaler calls its op in the way of a static graph. No other op may be called so.
void CallFromContext(const std::string& op, void* entry, phi::KernelContext* context) {
  if (op != "check_finite_and_unscale") std::abort();
  const size_t count = context->InputRangeAt(0).second;
  auto inputs = context->InputsBetween<DenseTensor>(0, count);
  auto outputs = context->MutableOutputBetween<DenseTensor>(0, count);
  using Kernel = void (*)(const void*, const void*, const void*, void*, void*);
  reinterpret_cast<Kernel>(entry)(&context->GetDeviceContext<phi::DeviceContext>(), &inputs,
                                  &context->InputAt<DenseTensor>(count), &outputs,
                                  context->MutableOutputAt<DenseTensor>(count));
}

void Register(const std::string& op, phi::Backend card) {
  static const std::vector<void*> entries = Entries(std::make_index_sequence<kMaxKernels>());
  auto& all = phi::KernelFactory::Instance().kernels();
  const phi::KernelKey cpu_key(phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, DataType::FLOAT32);
  if (!all.count(op) || !all[op].count(cpu_key)) return;
  const phi::Kernel cpu = all[op][cpu_key];
  void* entry = entries.at(sources.size());
  sources.push_back({op, cpu});
  for (DataType type : {DataType::FLOAT16, DataType::BFLOAT16}) {
    phi::Kernel kernel([op, entry](phi::KernelContext* context) { CallFromContext(op, entry, context); }, entry);
    *kernel.mutable_args_def() = cpu.args_def();
    for (auto* list : {&kernel.mutable_args_def()->input_defs(), &kernel.mutable_args_def()->output_defs()}) {
      for (auto& argument : *list) {
        if (argument.backend == phi::Backend::CPU) argument.SetBackend(card);
        if (argument.dtype == DataType::FLOAT32) argument.SetDataType(DataType::UNDEFINED);
      }
    }
    all[op][phi::KernelKey(card, phi::DataLayout::ALL_LAYOUT, type)] = kernel;
  }
}

}  // namespace

void RegisterHalfKernels(const char* device_type) {
  const size_t type_id = phi::CustomRegisteredDeviceMap::Instance().GetOrRegisterGlobalDeviceTypeId(device_type);
  const auto card = static_cast<phi::Backend>(static_cast<size_t>(phi::Backend::NUM_BACKENDS) + type_id);
  std::istringstream ops(kOps);
  for (std::string op; ops >> op;) {
    Register(op, card);
    Register(op + "_grad", card);
  }
}
