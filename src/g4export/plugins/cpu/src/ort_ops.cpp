// The ops as ONNX Runtime custom ops. No kernel runs before its operands' shapes and headers are checked.
#include <cstring>

#include "ort_node.h"

namespace g4 {
namespace {

const Matrix* matrix_in(const Tensor& words, int64_t offset, int64_t rows, int64_t columns) {
  const int64_t size = words.shape[0] * 4;
  require(offset >= 0 && offset % 4 == 0 && offset <= size - int64_t{sizeof(Matrix)},
          "a packed matrix starts outside its tensor");
  const auto* matrix = reinterpret_cast<const Matrix*>(words.as<char>() + offset);
  require(matrix->well_formed(), "a packed matrix has a damaged header");
  require(matrix->rows == rows && matrix->columns == columns, "a packed matrix has the wrong shape");
  require(matrix->bytes() <= size_t(size - offset), "a packed matrix ends outside its tensor");
  return matrix;
}

struct Port {
  ort::Type type;
  ort::Presence presence = ort::kRequired;
};

class NormedNode {
 public:
  static constexpr Port kInputs[] = {{ort::kFloat32}, {ort::kUndefined, ort::kVariadic}};
  static constexpr Port kOutputs[] = {{ort::kFloat32, ort::kVariadic}};

 protected:
  explicit NormedNode(const Attributes& node)
      : columns_(node.integer("columns", 1)),
        epsilon_(node.real("epsilon")),
        output_scale_(node.real("output_scale")),
        input_norm_(node.integer("input_norm")),
        output_norm_(node.integer("output_norm")),
        residual_(node.integer("residual")) {}

  void read_x(Call& call, NormedOp& op) const {
    const Tensor x = call.input("x", ort::kFloat32, {kAnySize, columns_});
    op = {int(x.shape[0]), columns_, epsilon_, x.as<float>(), nullptr, nullptr, nullptr, output_scale_};
  }

  void read_fused_operands(Call& call, NormedOp& op, int64_t width) const {
    if (input_norm_) op.input_norm = call.floats("input_norm", {columns_});
    if (output_norm_) op.output_norm = call.floats("output_norm", {width});
    if (residual_) op.residual = call.floats("residual", {op.tokens, width});
  }

  const int columns_;
  const float epsilon_, output_scale_;
  const bool input_norm_, output_norm_, residual_;
};

class LinearNode : public NormedNode {
 public:
  static constexpr const char* kName = "QuantLinear";

  explicit LinearNode(const Attributes& node)
      : NormedNode(node),
        rows_(node.integers("rows")),
        activation_(static_cast<Activation>(node.integer("activation"))),
        softcap_(node.real("softcap")) {
    require(activation_ <= Activation::kSoftcap, "unknown activation");
    const bool plain =
        activation_ == Activation::kNone && !output_norm_ && !residual_ && output_scale_ == 1.0f;
    require(activation_ == Activation::kGated ? rows_.size() == 2 && rows_[0] == rows_[1]
                                              : rows_.size() == 1 || (plain && rows_.size() > 1),
            "the matrices do not suit the activation");
  }

  Linear read(Call& call) const {
    Linear op{};
    read_x(call, op);
    op.activation = activation_;
    op.softcap = softcap_;
    for (int64_t rows : rows_) {
      op.matrices.push_back(matrix_in(call.input("matrix", ort::kInt32, {kAnySize}), 0, rows, columns_));
    }
    if (activation_ == Activation::kGeluTimes) op.factor = call.floats("factor", {op.tokens, rows_[0]});
    read_fused_operands(call, op, rows_[0]);
    for (size_t i = 0; i < (activation_ == Activation::kGated ? 1 : rows_.size()); ++i) {
      op.outputs.push_back(static_cast<float*>(call.output({op.tokens, rows_[i]})));
    }
    return op;
  }

 private:
  const std::vector<int64_t> rows_;
  const Activation activation_;
  const float softcap_;
};

class MoENode : public NormedNode {
 public:
  static constexpr const char* kName = "QuantMoE";

  explicit MoENode(const Attributes& node)
      : NormedNode(node),
        width_(node.integer("width", 1)),
        used_(node.integer("experts_used", 1)),
        experts_(node.integer("experts", used_)) {}

  MoE read(Call& call) const {
    MoE op{};
    read_x(call, op);
    op.width = width_;
    op.experts = experts_;
    op.experts_used = used_;
    op.router_logits = call.floats("router_logits", {op.tokens, experts_});
    op.expert_scales = call.floats("expert_scales", {experts_});
    const Tensor bank = call.input("bank", ort::kInt32, {kAnySize});
    const int64_t* table = call.input("table", ort::kInt64, {experts_, 3}).as<int64_t>();
    op.expert = [this, bank, table](int expert) {
      const int64_t* offsets = table + 3 * expert;
      return Expert{matrix_in(bank, offsets[0], width_, columns_),
                    matrix_in(bank, offsets[1], width_, columns_),
                    matrix_in(bank, offsets[2], columns_, width_)};
    };
    read_fused_operands(call, op, columns_);
    op.output = static_cast<float*>(call.output({op.tokens, columns_}));
    return op;
  }

 private:
  const int width_, used_, experts_;
};

class AttentionNode {
 public:
  static constexpr const char* kName = "SharedKVAttention";
  static constexpr Port kInputs[] = {{ort::kFloat32}, {ort::kUndefined}, {ort::kInt32},
                                     {ort::kInt32},   {ort::kFloat32},   {ort::kFloat32, ort::kVariadic}};
  static constexpr Port kOutputs[] = {{ort::kFloat32}, {ort::kUndefined, ort::kOptional}};

  explicit AttentionNode(const Attributes& node) {
    fixed_.heads = node.integer("heads", 1);
    fixed_.kv_heads = node.integer("kv_heads", 1);
    fixed_.rotary_pairs = node.integer("rotary_pairs", 1);
    fixed_.head_dim = node.integer("head_dim", 2 * fixed_.rotary_pairs);
    fixed_.window = node.integer("window");
    fixed_.scale = node.real("scale");
    fixed_.epsilon = node.real("epsilon");
    fixed_.owner = node.integer("owner");
    fixed_.value_norm = node.integer("value_norm");
    require(fixed_.heads % fixed_.kv_heads == 0, "heads is not a multiple of kv_heads");
  }

  Attention read(Call& call) const {
    Attention op = fixed_;
    const int64_t size = op.head_dim;
    const Tensor query = call.input("query", ort::kFloat32, {kAnySize, op.heads * size});
    const Tensor cache = call.input("cache", ort::kUndefined, {2, op.kv_heads, kAnySize, size});
    require(cache.type == ort::kFloat32 || cache.type == ort::kFloat16,
            "the cache must be float32 or float16");
    op.tokens = query.shape[0];
    op.query = query.as<float>();
    op.cache = cache.data;
    op.capacity = cache.shape[2];
    op.half_cache = cache.type == ort::kFloat16;
    op.positions = call.input("positions", ort::kInt32, {op.tokens}).as<int32_t>();
    op.horizons = call.input("horizons", ort::kInt32, {op.tokens}).as<int32_t>();
    op.frequencies = call.floats("frequencies", {op.rotary_pairs});
    op.query_norm = call.floats("query_norm", {size});
    for (int token = 0; token < op.tokens; ++token) {
      const int64_t keys = int64_t{op.horizons[token]} - op.first_key(token) + 1;
      require(op.positions[token] >= 0 && keys > 0, "a token has no key to see");
      require(op.horizons[token] < INT32_MAX - kSpanKeys, "a position is out of range");
      require(keys <= op.capacity, "a token sees more keys than the cache holds");
    }
    op.output = static_cast<float*>(call.output({op.tokens, op.heads * size}));
    if (!op.owner) return op;
    op.key = call.floats("key", {op.tokens, op.kv_heads * size});
    op.value = call.floats("value", {op.tokens, op.kv_heads * size});
    op.key_norm = call.floats("key_norm", {size});
    op.cache = call.output({2, op.kv_heads, op.capacity, size});
    // The runtime binds both to one address; any other caller still gets what the op's definition says.
    const size_t bytes = 2 * size * op.kv_heads * op.capacity * (op.half_cache ? 2 : 4);
    if (op.cache != cache.data) std::memcpy(op.cache, cache.data, bytes);
    return op;
  }

 private:
  Attention fixed_{};
};

template <class Body>
ort::Status* as_status(const char* name, Body body) {
  try {
    body();
    return nullptr;
  } catch (ort::Status* status) {
    return status;
  } catch (const std::exception& error) {
    return ort::CreateStatus(ort::kInvalidArgument, (std::string(name) + ": " + error.what()).c_str());
  }
}

template <class Node>
const ort::CustomOp* describe() {
  struct Kernel {
    Node node;
    const Kernels& kernels;
  };
  using Op = const ort::CustomOp*;
  static ort::CustomOp op{};
  op.version = ort::kApiVersion;
  op.GetName = [](Op) { return Node::kName; };
  op.GetExecutionProviderType = [](Op) { return "CPUExecutionProvider"; };
  op.GetInputTypeCount = [](Op) { return std::size(Node::kInputs); };
  op.GetInputType = [](Op, size_t i) { return Node::kInputs[i].type; };
  op.GetInputCharacteristic = [](Op, size_t i) { return Node::kInputs[i].presence; };
  op.GetOutputTypeCount = [](Op) { return std::size(Node::kOutputs); };
  op.GetOutputType = [](Op, size_t i) { return Node::kOutputs[i].type; };
  op.GetOutputCharacteristic = [](Op, size_t i) { return Node::kOutputs[i].presence; };
  op.GetInputMemoryType = [](Op, size_t) { return 0; };
  op.GetVariadicInputHomogeneity = [](Op) { return 0; };
  op.GetVariadicInputMinArity = op.GetVariadicOutputMinArity = [](Op) { return 1; };
  op.GetVariadicOutputHomogeneity = op.GetStartVersion = op.GetEndVersion = [](Op) { return 1; };
  op.CreateKernelV2 = [](Op, ort::Api, const ort::KernelInfo* info, void** kernel) {
    return as_status(Node::kName, [&] { *kernel = new Kernel{Node(Attributes{info}), choose_kernels()}; });
  };
  op.KernelComputeV2 = [](void* address, ort::Context* context) {
    return as_status(Node::kName, [&] {
      const Kernel& kernel = *static_cast<Kernel*>(address);
      Call call(context);
      const auto operands = kernel.node.read(call);
      if (operands.tokens > 0) run(call.machine(kernel.kernels), operands);
    });
  };
  op.KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  return &op;
}

ort::Domain* make_domain() {
  ort::Domain* domain;
  check(ort::CreateCustomOpDomain("g4", &domain));
  for (const ort::CustomOp* op : {describe<LinearNode>(), describe<MoENode>(), describe<AttentionNode>()}) {
    check(ort::CustomOpDomain_Add(domain, op));
  }
  return domain;
}

}  // namespace
}  // namespace g4

extern "C" __attribute__((visibility("default"))) ort::Status* RegisterCustomOps(ort::SessionOptions* options,
                                                                                 const ort::ApiBase* base) {
  ort::api = base->GetApi(ort::kApiVersion);
  return g4::as_status("g4export", [&] {
    static ort::Domain* const domain = g4::make_domain();  // sessions borrow it, so it is never released
    g4::check(ort::AddCustomOpDomain(options, domain));
  });
}
