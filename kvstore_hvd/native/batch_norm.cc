// BatchNorm over the samples of several ranks, on a CPU.
//
// These kernels take the place of those of MXNet's own BatchNorm, so a graph needs no other node.
// A node covers the ranks of the exchange that its mark names, or else those of the process's
// default. With neither, and whenever it uses its running statistics, it runs MXNet's kernel.
//
// An operator waits for the other ranks on the engine's thread, so all must come to their exchanges
// in one order. The engine keeps the order of operators that write the same variable, and the only
// one that all CPU contexts share is the random generator's. So they ask for it, and draw nothing.

#define _GLIBCXX_USE_CXX11_ABI 0  // the std::string of MXNet's attributes

#include <cmath>
#include <cstdlib>
#include <functional>
#include <future>
#include <map>
#include <string>
#include <unordered_map>

#include "norm_arrays.h"
#include "norm_exchange.h"

namespace {

using namespace operands;

// The leading members of BatchNormParam, NodeAttrs and OpContext.
struct Settings {
  double epsilon;
  float momentum;
  bool fix_gamma, use_global_stats, output_mean_var;
  int axis;
};
struct Node {
  void* op;
  std::string name;
  std::unordered_map<std::string, std::string> attributes;

  // They follow the map and a pointer to their type. Before GCC 4.9 a map was one word shorter.
  static inline size_t map_words = sizeof attributes / sizeof(void*) - 1;
  const Settings* settings() const {
    return reinterpret_cast<const Settings* const*>(&attributes)[map_words + 1];
  }
};
struct Context {
  bool needs_gradient, is_training;
};

using Requests = std::vector<int>;
template <typename Element>
using Kernel = void(const Node&, const Context&, const List<Element>& inputs, const Requests&,
                    const List<Element>& outputs);
using Resources = std::vector<int>(const Node&);
template <typename Function>
using SetAttribute = void(void* op, const std::string&, const std::function<Function>&, int level);

// Mirrored by a list in batch_norm.py. Each pair is forward, then backward.
struct Functions {
  SetAttribute<Resources>* set_resources;
  SetAttribute<Kernel<Blob>>* set_blob_kernel;
  SetAttribute<Kernel<Array>>* set_array_kernel;
  Kernel<Blob>* blob_kernels[2];
  Kernel<Array>* array_kernels[2];
  OneDnn onednn;
} mxnet;

// The places of the inputs and outputs. Backward, the outputs are the gradients of the first three.
enum { kData, kGamma, kBeta, kRunningMean, kRunningVariance };
enum { kResult, kMean, kInverseStd, kOutputs };
// The backward operator has these inputs before the forward one's.
enum { kGradient, kSavedMean, kSavedInverseStd, kSaved };
constexpr int kInputs[] = {5, kSaved + 5};

// Never destroyed, since the engine's threads may outlast the process's exit handlers.
struct Registry {
  std::mutex lock;
  std::map<int, Exchange> exchanges;
  std::atomic<int> by_default = 0;
  std::atomic<bool> is_local = false;
}& registry = *new Registry;

// The number of its exchange, or 0. It is negative if the batch is only padding.
int mark_of(const Node& node) {
  for (const auto& [key, value] : node.attributes) {
    if (key == "__kvstore_hvd_ranks__") return std::atoi(value.c_str());
  }
  return registry.by_default;
}

Exchange* find_exchange(int number) {
  const std::lock_guard<std::mutex> guard(registry.lock);
  const auto found = registry.exchanges.find(number);
  return found == registry.exchanges.end() ? nullptr : &found->second;
}

// Null if the node is to run MXNet's kernel.
Exchange* exchange_of(const Node& node, const Context& context) {
  if (!context.is_training || node.settings()->use_global_stats) return nullptr;
  const int mark = mark_of(node);
  if (!mark || registry.is_local) return nullptr;
  Exchange* exchange = find_exchange(std::abs(mark));
  if (!exchange) {
    throw std::runtime_error(
        "kvstore_hvd: The graph of a SyncBatchNorm trains only by a call of its own block.");
  }
  return exchange->is_own() ? exchange : nullptr;
}

// One run of an operator. An output that is not asked for is null.
struct Call {
  const Node& node;
  Exchange& exchange;
  const Requests& requests;
  Layout layout;
  void* inputs[kInputs[1]];
  void* outputs[kOutputs];

  // Turns this rank's two sums for each channel into all ranks', and returns how many values a
  // channel has on all. Backward, the saved means tell apart layers that are otherwise alike.
  double add_ranks(std::vector<double>& sums, const void* saved_means, size_t bytes) const {
    uint32_t signature = 2 * layout.channels + (bytes > 0);
    for (size_t i = 0; i < bytes; ++i) {
      signature = signature * 16777619 ^ static_cast<const uint8_t*>(saved_means)[i];
    }
    sums.push_back(mark_of(node) < 0 ? 0 : layout.count());
    const int outcome = exchange.sum(sums, signature);
    if (outcome == Exchange::kSummed) return sums.back();
    const std::string place = std::string("the ") + (bytes ? "backward" : "forward") +
                              " pass of a BatchNorm of " + std::to_string(layout.channels) +
                              " channels";
    if (outcome == Exchange::kFailed) {
      throw std::runtime_error("kvstore_hvd: The other ranks could not be reached in " + place + ".");
    }
    throw std::runtime_error(
        "kvstore_hvd: The ranks disagree: this one is in " + place + ", and another is in some "
        "other pass. All must run the same layers in the same order, forward and backward.");
  }
};

template <typename Real>
void store(void* array, int64_t index, int request, Real value) {
  if (!array) return;
  Real& element = static_cast<Real*>(array)[index];
  element = request == kAdd ? element + value : value;
}

template <typename Value>
void forward(const Call& call) {
  using Real = Wide<Value>;
  const Settings& settings = *call.node.settings();
  const int64_t channels = call.layout.channels;
  const Value* x = static_cast<Value*>(call.inputs[kData]);
  Real* gamma = static_cast<Real*>(call.inputs[kGamma]);
  const Real* beta = static_cast<Real*>(call.inputs[kBeta]);

  // Sums of doubles leave a float's variance exact enough wherever its mean lies. A double's
  // squares must be taken again, around that mean.
  std::vector<Real> means(channels);
  std::vector<double> variances(channels);
  for (int round = 0; round < (std::is_same_v<Value, double> ? 2 : 1); ++round) {
    std::vector<double> sums(2 * channels);
    run_strips<SumChannels<false>>(call.layout, x, x, means.data(), sums.data());
    if (mark_of(call.node) < 0) sums.assign(2 * channels, 0);
    const double count = std::max(call.add_ranks(sums, nullptr, 0), 1.0);
    for (int64_t channel = 0; channel < channels; ++channel) {
      const double shift = sums[2 * channel] / count;
      means[channel] += shift;
      variances[channel] = std::max(sums[2 * channel + 1] / count - shift * shift, 0.0);
    }
  }

  std::vector<Line<Real>> lines(channels);
  for (int64_t channel = 0; channel < channels; ++channel) {
    const double spread = variances[channel] + settings.epsilon;
    const Real inverse_std = spread == 0 ? 0 : 1 / std::sqrt(spread);
    // This is MXNet's condition, though it is the request for the means.
    if (settings.fix_gamma && call.requests[kGamma] == kWrite) gamma[channel] = 1;
    const Real slope = settings.fix_gamma ? inverse_std : inverse_std * gamma[channel];
    lines[channel] = {means[channel], slope, beta[channel], 1};
    store(call.outputs[kMean], channel, kWrite, means[channel]);
    store(call.outputs[kInverseStd], channel, kWrite, inverse_std);
  }
  if (Value* result = static_cast<Value*>(call.outputs[kResult])) {
    run_strips<WriteChannels<false, false>>(call.layout, x, x, lines.data(), result);
  }
}

// The gradients of gamma and beta are this rank's own part. As in MXNet's kernel for a CPU, it is
// here that the running statistics move.
template <typename Value>
void backward(const Call& call) {
  using Real = Wide<Value>;
  const Settings& settings = *call.node.settings();
  const int64_t channels = call.layout.channels;
  const auto input = [&](int place) { return static_cast<Real*>(call.inputs[place]); };
  const Value* x = static_cast<Value*>(call.inputs[kSaved + kData]);
  const Value* gradient = static_cast<Value*>(call.inputs[kGradient]);
  const Real* means = input(kSavedMean);

  std::vector<double> own(2 * channels);
  run_strips<SumChannels<true>>(call.layout, x, gradient, means, own.data());
  std::vector<double> sums = own;
  const double count = call.add_ranks(sums, means, channels * sizeof(Real));

  std::vector<Line<Real>> lines(channels);
  for (int64_t channel = 0; channel < channels; ++channel) {
    const double inverse_std = input(kSavedInverseStd)[channel];
    const double gamma = settings.fix_gamma ? 1 : input(kSaved + kGamma)[channel];
    const double weight = 1 / std::max(count, 1.0);
    lines[channel] = {means[channel],
                      Real(sums[2 * channel + 1] * weight * inverse_std * inverse_std),
                      Real(sums[2 * channel] * weight), Real(gamma * inverse_std)};
    const Real of_gamma = settings.fix_gamma ? 0 : own[2 * channel + 1] * inverse_std;
    store(call.outputs[kGamma], channel, call.requests[kGamma], of_gamma);
    store(call.outputs[kBeta], channel, call.requests[kBeta], Real(own[2 * channel]));
    if (!count) continue;
    const auto move = [&](int place, Real found) {
      Real& running = input(kSaved + place)[channel];
      running = running * settings.momentum + found * (Real(1) - settings.momentum);
    };
    move(kRunningMean, means[channel]);
    move(kRunningVariance, 1 / (inverse_std * inverse_std) - settings.epsilon);
  }
  Value* result = static_cast<Value*>(call.outputs[kData]);
  if (result && call.requests[kData] == kAdd) {
    run_strips<WriteChannels<true, true>>(call.layout, x, gradient, lines.data(), result);
  } else if (result) {
    run_strips<WriteChannels<true, false>>(call.layout, x, gradient, lines.data(), result);
  }
}

void run(const Call& call, int dtype, bool is_backward) {
  switch (dtype) {
    case kFloat32: return (is_backward ? backward<float> : forward<float>)(call);
    case kFloat64: return (is_backward ? backward<double> : forward<double>)(call);
    case kFloat16: return (is_backward ? backward<Half> : forward<Half>)(call);
  }
  throw std::runtime_error(
      "kvstore_hvd: BatchNorm over several ranks takes float16, float32 or float64.");
}

int axis_of(const Node& node, const Shape& shape) {
  return node.settings()->axis + (node.settings()->axis < 0 ? shape.ndim : 0);
}

// MXNet calls this one where oneDNN is missing or turned off, and for sparse arrays.
template <bool kBackward>
void on_blobs(const Node& node, const Context& context, const List<Blob>& inputs,
              const Requests& requests, const List<Blob>& outputs) {
  Exchange* exchange = exchange_of(node, context);
  if (!exchange) return mxnet.blob_kernels[kBackward](node, context, inputs, requests, outputs);
  const int count = kInputs[kBackward];
  const Blob& x = inputs.at(kBackward ? kSaved + kData : kData, count);
  Call call{node, *exchange, requests, plain_layout(x.shape, axis_of(node, x.shape))};
  for (int i = 0; i < count; ++i) call.inputs[i] = inputs.at(i, count).values;
  for (int i = 0; i < kOutputs; ++i) {
    if (requests[i] != kNoWrite) call.outputs[i] = outputs.at(i, kOutputs).values;
  }
  run(call, x.dtype(), kBackward);
}

// Between two convolutions the batch stays in oneDNN's layout, which saves reordering it twice.
template <bool kBackward>
void on_arrays(const Node& node, const Context& context, const List<Array>& inputs,
               const Requests& requests, const List<Array>& outputs) {
  Exchange* exchange = exchange_of(node, context);
  if (!exchange) return mxnet.array_kernels[kBackward](node, context, inputs, requests, outputs);
  const int count = kInputs[kBackward], data = kBackward ? kSaved + kData : kData;
  Array &x = inputs.at(data, count), &first = inputs.at(0, count), &result = outputs.at(0, kOutputs);
  const int axis = axis_of(node, x.shape);
  Call call{node, *exchange, requests, plain_layout(x.shape, axis)};

  const auto blocked = blocked_layout(x, axis), of_first = blocked_layout(first, axis);
  if (blocked && of_first && blocked->block == of_first->block && requests[0] == kWrite &&
      onednn.take_layout(&result, description_of(x))) {
    call.layout = *blocked;
    call.inputs[data] = x.chunk->values;
    call.inputs[0] = first.chunk->values;
    call.outputs[0] = result.chunk->values;
  }
  Plain plain;
  for (int i = 0; i < count; ++i) {
    if (!call.inputs[i]) call.inputs[i] = plain.read(inputs.at(i, count));
  }
  for (int i = 0; i < kOutputs; ++i) {
    if (!call.outputs[i] && requests[i] != kNoWrite) {
      call.outputs[i] = Plain::write(outputs.at(i, kOutputs));
    }
  }
  run(call, x.dtype(), kBackward);
}

std::vector<int> resources(const Node& node) {
  constexpr int kGenerator = 0, kScratch = 1;
  if (mark_of(node) && !node.settings()->use_global_stats) return {kScratch, kGenerator};
  return {kScratch};
}

template <bool kBackward>
void replace(void* op) {
  constexpr int kAboveBuiltIn = 11;
  mxnet.set_resources(op, "FResourceRequest", resources, kAboveBuiltIn);
  mxnet.set_blob_kernel(op, "FCompute<cpu>", on_blobs<kBackward>, kAboveBuiltIn);
  if (mxnet.array_kernels[kBackward]) {
    mxnet.set_array_kernel(op, "FComputeEx<cpu>", on_arrays<kBackward>, kAboveBuiltIn);
  }
}

}  // namespace

// False if the kernels cannot be replaced. `sample` is the symbol of a BatchNorm with `epsilon`.
extern "C" int kvstore_hvd_replace_batch_norm(const void* functions, void* op, void* backward_op,
                                              const void* sample, double epsilon, int few_axes) {
#ifdef __GLIBCXX__  // another standard library lays its classes out differently from MXNet's
  if (mxnet.set_resources) return true;
  const Node& node = ***static_cast<const Node* const* const*>(sample);  // its first output's
  if (node.settings()->epsilon != epsilon) ++Node::map_words;
  if (node.settings()->epsilon != epsilon) return false;
  mxnet = *static_cast<const Functions*>(functions);
  onednn = mxnet.onednn;
  Shape::few = few_axes;
  try {
    replace<false>(op);
    replace<true>(backward_op);
    return true;
  } catch (const std::exception&) {
    mxnet.set_resources = nullptr;  // a library of the user's has replaced them before
  }
#endif
  return false;
}

// `board` has a row for each rank, and must stay mapped. Without one, `callback` sums.
extern "C" void kvstore_hvd_add_exchange(int number, Handle board, int rank, int size, int crowded,
                                         void* callback) {
  std::optional<Team> team;
  void* rows = nullptr;
  if (board && !engine.data(board, &rows)) {
    team.emplace(static_cast<BoardRow*>(rows), rank, size, crowded);
  }
  const std::lock_guard<std::mutex> guard(registry.lock);
  registry.exchanges.try_emplace(number, team, reinterpret_cast<Exchange::Callback*>(callback));
}

extern "C" void kvstore_hvd_cover_batch_norm(int number) { registry.by_default = number; }

extern "C" int kvstore_hvd_keep_batch_norm_local(int is_local) {
  return registry.is_local.exchange(is_local);
}

extern "C" void kvstore_hvd_exchanges_begun(int number, uint64_t* count) {
  *count = find_exchange(number)->begun();
}

// Returns once the array has been written. The engine releases a task even if it skips it.
extern "C" void kvstore_hvd_await(Handle array) {
  const int cpu[] = {1, 0}, prioritized = 3;
  using Promise = std::promise<void>;
  Promise* const done = new Promise;
  const std::future<void> ready = done->get_future();
  const auto release = [](void* own) { delete static_cast<Promise*>(own); };
  engine.push([](void*, void*) {}, done, release, cpu, &array, 1, nullptr, 0, &prioritized, 0,
              "kvstore_hvd_await");
  ready.wait();
}
