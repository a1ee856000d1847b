// MXNet's Custom operator, for operators that sum over the ranks.
//
// A batch norm in float32 on a CPU runs batch_norm.c in place of its Python code. Where its data,
// and in backward its gradient, are in one of oneDNN's blocked layouts, they stay there.
//
// Two things differ from Custom. Backward declares that it writes the running statistics. And
// both directions ask for the random generator, of which there is one: the engine then runs them
// one at a time, in the order of the script, even in a graph with static shapes.
//
// MXNet's wheels come from GCC 4.8, so two things are out of bounds here: whatever follows a
// std::unordered_map in a class, as a Node's inputs do, and a std::function with value arguments.

#include <mxnet/c_api.h>
#include <mxnet/ndarray.h>
#include <mxnet/op_attr_types.h>
#include <mxnet/resource.h>
#include <nnvm/op_attr_types.h>

#include "batch_norm.h"

namespace mxnet {
// As in MXNet's src/operator/nn/mkldnn/mkldnn_base-inl.h, which its wheels leave out.
class MKLDNNMemory {
 public:
  MKLDNNMemory(dnnl::memory::desc desc, void *address);
  std::shared_ptr<dnnl::memory> mem;
  dnnl::memory::desc desc;
  size_t size;
};
}  // namespace mxnet

namespace {
using namespace mxnet;
using Arrays = std::vector<NDArray>;
using Requests = std::vector<OpReqType>;

// The engine runs this context's operators on a thread of their own.
const Context WAITING_CONTEXT = Context::CPU(63);

Meeting *meeting;
std::string compiled_type;  // the op_type that runs in C

// The channels in a block. 0 unless the array is float32 in a layout such as nChw16c, unpadded.
int block_of(const NDArray &array) {
  if (!array.IsMKLDNNData() || array.IsView() || array.dtype() != mshadow::kFloat32) return 0;
  const dnnl_memory_desc_t &desc = array.ptr_->mkl_mem_->desc.data;
  const dnnl_blocking_desc_t &layout = desc.format_desc.blocking;
  if (desc.format_kind != dnnl_blocked || desc.ndims != array.shape().ndim()) return 0;
  if (layout.inner_nblks != 1 || layout.inner_idxs[0] != 1) return 0;
  const int block = layout.inner_blks[0];
  if (16 % block || desc.dims[1] % block) return 0;
  dnnl_dim_t stride = block;
  for (int axis = desc.ndims; axis--;) {
    if (desc.dims[axis] != array.shape()[axis] || layout.strides[axis] != stride) return 0;
    stride *= desc.dims[axis] / (axis == 1 ? block : 1);
  }
  return block;
}

float *values_of(const NDArray &array) {
  return reinterpret_cast<float *>(static_cast<char *>(array.ptr_->shandle.dptr) + array.byte_offset_);
}

int64_t *indices_of(const NDArray &sparse, int number) {
  return static_cast<int64_t *>(sparse.ptr_->aux_handles[number].dptr);
}

// MXNet's operator, too, works on a dense copy of a sparse array.
NDArray dense_copy(const NDArray &sparse) {
  NDArray dense(sparse.shape(), sparse.ctx(), false);
  const int64_t size = sparse.shape().Size(), rows = sparse.shape()[0], width = size / rows;
  float *to = values_of(dense);
  std::fill_n(to, size, 0.f);
  if (!sparse.storage_initialized()) return dense;
  const float *from = values_of(sparse);
  const int64_t *first = indices_of(sparse, 0);
  if (sparse.storage_type() == kRowSparseStorage) {
    for (int64_t i = 0; i < sparse.aux_shape(0)[0]; i++)
      std::copy_n(from + i * width, width, to + first[i] * width);
  } else {
    for (int64_t row = 0; row < rows; row++)
      for (int64_t i = first[row]; i < first[row + 1]; i++)
        to[row * width + indices_of(sparse, 1)[i]] = from[i];
  }
  return dense;
}

// With every place present, a sparse array's values lie as a dense array's do.
void allocate(const NDArray &array) {
  if (array.storage_type() == kDefaultStorage) return array.CheckAndAlloc();
  const int64_t size = array.shape().Size(), rows = array.shape()[0], width = size / rows;
  if (array.storage_type() == kRowSparseStorage) {
    array.CheckAndAlloc({TShape(1, rows)});
    for (int64_t row = 0; row < rows; row++) indices_of(array, 0)[row] = row;
  } else {
    array.CheckAndAlloc({TShape(1, rows + 1), TShape(1, size)});
    for (int64_t row = 0; row <= rows; row++) indices_of(array, 0)[row] = row * width;
    for (int64_t i = 0; i < size; i++) indices_of(array, 1)[i] = i % width;
  }
}

Output output_of(const NDArray &array, OpReqType request) {
  if (request == kNullOp) return {nullptr, false};
  allocate(array);
  return {values_of(array), request == kAddTo};
}

// The first `count` inputs and the first output have the data's shape. They get one layout, which
// is blocked only if `takes_blocks`. Returns the channels in a block, or 0.
int lay_out(Arrays &inputs, int count, const NDArray &output, OpReqType request, bool takes_blocks) {
  const bool is_free = request != kAddTo && !output.IsView();
  const bool is_dense = request == kNullOp || output.storage_type() == kDefaultStorage;
  int block = takes_blocks && is_free && is_dense ? block_of(inputs[0]) : 0;
  for (int i = 1; i < count; i++) block = block_of(inputs[i]) == block ? block : 0;
  if (block && request != kNullOp) {
    output.CheckAndAlloc();
    const auto &desc = inputs[0].ptr_->mkl_mem_->desc;
    output.ptr_->mkl_mem_ = std::make_shared<MKLDNNMemory>(desc, output.ptr_->shandle.dptr);
  } else if (request == kAddTo && output.IsMKLDNNData()) {
    output.ptr_->Reorder2Default();
  }
  for (int i = 0; !block && i < count; i++)
    if (inputs[i].storage_type() == kDefaultStorage) inputs[i] = inputs[i].Reorder2Default();
  return block;
}

// The state of one pass through one layer. `python` is Custom's, unless the pass runs in C.
struct State {
  OpStatePtr python;
  Pass pass{};
  std::vector<double> moments;
  int axis = 1;

  State() { __atomic_add_fetch(&meeting->passes, 1, __ATOMIC_SEQ_CST); }
  ~State() { __atomic_sub_fetch(&meeting->passes, 1, __ATOMIC_SEQ_CST); }

  // With BatchNorm's defaults.
  void read(const std::map<std::string, std::string> &attributes) {
    const auto get = [&](const char *name, const char *fallback) {
      return attributes.count(name) ? attributes.at(name) : fallback;
    };
    const auto number = [&](const char *name, const char *fallback) {
      double value;
      std::istringstream text(get(name, fallback));
      text.imbue(std::locale::classic());
      text >> value;
      return value;
    };
    axis = number("axis", "1");
    pass.layer = number("layer", "0");
    pass.eps = number("eps", "0.001");
    pass.momentum = number("momentum", "0.9");
    pass.fix_gamma = std::strchr("Tt1", get("fix_gamma", "True")[0]) != nullptr;
  }

  Shape shape_of(const TShape &shape, int block) const {
    const int ndim = shape.ndim(), at = (axis + ndim) % ndim;
    const int64_t outer = shape.ProdShape(0, at), inner = shape.ProdShape(at + 1, ndim);
    return block ? Shape{outer, shape[at] / block, inner, block} : Shape{outer, shape[at], inner, 1};
  }

  void run(bool is_forward, bool is_train, Arrays in, const Requests &requests, const Arrays &out) {
    const int count = is_forward ? 1 : 2;
    for (int i = 0; i < count; i++)
      if (in[i].storage_type() != kDefaultStorage) in[i] = dense_copy(in[i]);
    const bool has_channels_first = (axis + in[0].shape().ndim()) % in[0].shape().ndim() == 1;
    const int block = lay_out(in, count, out[0], requests[0], has_channels_first);
    const Shape shape = shape_of(in[0].shape(), block);
    std::vector<float *> values;
    for (const NDArray &array : in) array.CheckAndAlloc(), values.push_back(values_of(array));
    std::vector<Output> outputs;
    for (size_t i = 0; i < out.size(); i++) outputs.push_back(output_of(out[i], requests[i]));
    if (is_forward) {
      moments.resize(3 * shape.groups * shape.block);
      pass.moments = moments.data(), pass.is_train = is_train;
      batch_norm_forward(meeting, &pass, &shape, values[0], values[1], values[2], &values[3], &outputs[0]);
    } else {
      batch_norm_backward(meeting, &pass, &shape, values[1], values[0], &values[2], &outputs[0]);
    }
  }
};

// Where Python sums, it needs the engine's usual thread to be free for the message.
void run_beside_the_engine(std::function<void()> work) {
  using Work = std::function<void()>;
  const auto call = [](void *, void *work) { (*static_cast<Work *>(work))(); };
  const auto free = [](void *work) { delete static_cast<Work *>(work); };
  MXEnginePushSync(call, new Work(work), free, &WAITING_CONTEXT, nullptr, 0, nullptr, 0);
}

// Custom passes only addresses to Python, so reordered copies must live until it has finished.
struct Call {
  Arrays inputs;
  engine::CallbackOnComplete on_complete;

  static void finish(Engine *, void *pointer, const dmlc::Error *error) {
    std::unique_ptr<Call>(static_cast<Call *>(pointer))->on_complete(error);
  }
};

// The start of the class of that name in MXNet's src/operator/custom/custom.cc.
struct CustomParam {
  std::string op_type;
  size_t num_args, num_outs, num_auxs;
  std::vector<int> bwd_idx;
};

// Backward needs only the gradient and the data. Python may fail on the empty places of gamma, beta
// and the output (see declare_backward_dependency), so they get a small array that nothing reads.
FStatefulComputeEx with_no_empty_input(FStatefulComputeEx backward) {
  return [=](const OpStatePtr &state, const OpContext &context, Arrays inputs,
             const std::vector<OpReqType> &req, const Arrays &outputs) {
    state.get_state<CustomParam>().bwd_idx = {0, 1, 2, 3, 4};
    inputs.insert(inputs.begin() + 2, 3, NDArray(inputs.back()));
    backward(state, context, inputs, req, outputs);
  };
}

FStatefulComputeEx compute(FStatefulComputeEx custom, bool is_forward) {
  return [=](const OpStatePtr &pointer, OpContext context, Arrays inputs, const Requests &requests,
             const Arrays &outputs) {
    State &state = pointer.get_state<State>();
    if (state.python) {
      lay_out(inputs, is_forward ? 1 : 2, outputs[0], requests[0], false);
      auto *call = new Call{inputs, context.async_on_complete};
      context.async_on_complete = Engine::Get()->CreateCallback(Call::finish, call);
      return custom(state.python, context, inputs, requests, outputs);
    }
    const auto work = [=] {
      pointer.get_state<State>().run(is_forward, context.is_train, inputs, requests, outputs);
      context.async_on_complete();
    };
    const bool is_train = is_forward ? context.is_train : state.pass.is_train;
    is_train && !meets_directly(meeting) ? run_beside_the_engine(work) : work();
  };
}

template <typename Value>
Value attribute(const std::string &op, const char *name) {
  return Op::GetAttr<Value>(name)[Op::Get(op)];
}

// Custom has the same function for GPUs.
FStatefulComputeEx compute_of(const std::string &op) {
  return attribute<FStatefulComputeEx>(op, "FStatefulComputeEx<cpu>");
}

// FCreateOpState takes a Context by value, so it is called, and made, in GCC 4.8's way.
OpStatePtr create_state(const std::_Any_data &, const nnvm::NodeAttrs &node, Context ctx,
                        const ShapeVector &shapes, const std::vector<int> &types) {
  OpStatePtr pointer = OpStatePtr::Create<State>();
  State &state = pointer.get_state<State>();
  const std::map<std::string, std::string> attributes(node.dict.begin(), node.dict.end());
  const auto is_float32 = [](int type) { return type == mshadow::kFloat32; };
  if (attributes.at("op_type") == compiled_type && ctx.dev_mask() == Context::kCPU &&
      std::all_of(types.begin(), types.end(), is_float32)) {
    state.read(attributes);
  } else {
    static const auto custom = attribute<FCreateOpState>("Custom", "FCreateOpState");
    const auto create = reinterpret_cast<decltype(&create_state)>(custom._M_invoker);
    state.python = create(custom._M_functor, node, ctx, shapes, types);
  }
  return pointer;
}

// Op::set_attr passes a std::function that takes a pointer by value.
template <typename Value>
void set(const Op &op, const char *name, Value value) {
  auto &table = const_cast<nnvm::OpMap<Value> &>(Op::GetAttr<Value>(name)).data_;
  table.resize(std::max<size_t>(table.size(), op.index_ + 1));
  table[op.index_] = {value, 1};
}

template <typename Value>
void inherit(const Op &op, const std::string &parent, const char *name) {
  set(op, name, attribute<Value>(parent, name));
}

Op &derive(const std::string &name, const std::string &parent, FStatefulComputeEx compute) {
  Op &op = dmlc::Registry<Op>::Get()->__REGISTER_OR_GET__(name);
  const Op *original = Op::Get(parent);
  op.arguments = original->arguments;
  op.attr_parser = original->attr_parser;
  op.get_num_inputs = original->get_num_inputs;
  op.get_num_outputs = original->get_num_outputs;
  inherit<FExecType>(op, parent, "FExecType");
  inherit<FInferStorageType>(op, parent, "FInferStorageType");
  set(op, "FStatefulComputeEx<cpu>", compute);
  set(op, "FStatefulComputeEx<gpu>", compute);
  set(op, "TIsMKLDNN", true);
  set<FResourceRequest>(op, "FResourceRequest", [](const nnvm::NodeAttrs &) {
    return std::vector<ResourceRequest>{ResourceRequest::kRandom};
  });
  return op;
}
}  // namespace

extern "C" void register_operator(const char *name, const char *type_in_c, Meeting *ranks) {
  compiled_type = type_in_c, meeting = ranks;
  const auto python = with_no_empty_input(compute_of("_backward_Custom"));
  Op &backward = derive(std::string("_backward") + name, "_backward_Custom", compute(python, false));
  set(backward, "TIsBackward", true);
  set(backward, "TIsLayerOpBackward", true);
  set<nnvm::FMutateInputs>(backward, "FMutateInputs", [](const nnvm::NodeAttrs &) {
    return std::vector<uint32_t>{2, 3};  // after the gradient and the data
  });

  Op &forward = derive(name, "Custom", compute(compute_of("Custom"), true));
  FCreateOpState create = attribute<FCreateOpState>("Custom", "FCreateOpState");
  create._M_invoker = reinterpret_cast<decltype(create._M_invoker)>(create_state);
  set(forward, "FCreateOpState", create);
  inherit<FInferShape>(forward, "Custom", "FInferShape");
  inherit<nnvm::FInferType>(forward, "Custom", "FInferType");
  inherit<nnvm::FListInputNames>(forward, "Custom", "FListInputNames");
  inherit<nnvm::FListOutputNames>(forward, "Custom", "FListOutputNames");
  inherit<nnvm::FMutateInputs>(forward, "Custom", "FMutateInputs");
  const auto gradient = attribute<nnvm::FGradient>("Custom", "FGradient");
  set<nnvm::FGradient>(forward, "FGradient", [=, &backward](auto &node, auto &heads) {
    std::vector<nnvm::NodeEntry> gradients = gradient(node, heads);
    gradients[0].node->attrs.op = &backward;
    return gradients;
  });
}
