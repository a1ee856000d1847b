// MXNet's Custom operator, for a batch norm whose arrays stay in oneDNN's blocked layout.
//
// For Custom, MXNet reorders each array, and the next convolution reorders it back. Here, where the
// data, and in backward its gradient, are blocked alike, Python gets them as they lie, with the
// shape (N, C / block, ..., block), and the result is blocked too.
//
// Two more things differ from Custom. Backward declares that it writes the running statistics. And
// both directions ask for the random generator, of which there is one: the engine then runs them
// one at a time, in the order of the script, even in a graph with static shapes.
//
// MXNet's wheels come from GCC 4.8, so two things are out of bounds here: whatever follows a
// std::unordered_map in a class, as a Node's inputs do, and a std::function with value arguments.

#include <mxnet/ndarray.h>
#include <mxnet/op_attr_types.h>
#include <mxnet/resource.h>
#include <nnvm/op_attr_types.h>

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

bool python_takes_blocks;

// The channels in a block. 0 unless the array is float32 in a layout such as nChw16c, unpadded.
int block_of(const NDArray &array) {
  if (!python_takes_blocks) return 0;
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

// The same memory as a plain array with one more axis.
NDArray as_blocks(const NDArray &array, int block) {
  std::vector<dim_t> shape(array.shape().begin(), array.shape().end());
  shape[1] /= block;
  shape.push_back(block);
  auto *values = static_cast<float *>(array.ptr_->shandle.dptr);
  const int id = array.ctx().dev_id;
  return NDArray(TBlob(values, TShape(shape.begin(), shape.end()), cpu::kDevMask, id), id);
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

// The first `count` inputs and the first output have the data's shape.
FStatefulComputeEx in_blocks(FStatefulComputeEx custom, int count) {
  return [=](const OpStatePtr &state, OpContext context, Arrays inputs,
             const std::vector<OpReqType> &req, Arrays outputs) {
    NDArray &output = outputs[0];
    int block = req[0] == kAddTo || output.IsView() ? 0 : block_of(inputs[0]);
    for (int i = 1; i < count; i++) block = block_of(inputs[i]) == block ? block : 0;
    if (block && req[0] != kNullOp) {
      output.CheckAndAlloc();
      const auto &desc = inputs[0].ptr_->mkl_mem_->desc;
      output.ptr_->mkl_mem_ = std::make_shared<MKLDNNMemory>(desc, output.ptr_->shandle.dptr);
      output = as_blocks(output, block);
    } else if (req[0] == kAddTo && output.IsMKLDNNData()) {
      output.ptr_->Reorder2Default();
    }
    for (int i = 0; i < count; i++)
      if (inputs[i].storage_type() == kDefaultStorage)
        inputs[i] = block ? as_blocks(inputs[i], block) : inputs[i].Reorder2Default();
    auto *call = new Call{inputs, context.async_on_complete};
    context.async_on_complete = Engine::Get()->CreateCallback(Call::finish, call);
    custom(state, context, inputs, req, outputs);
  };
}

template <typename Value>
Value attribute(const std::string &op, const char *name) {
  return Op::GetAttr<Value>(name)[Op::Get(op)];
}

// Custom has the same function for GPUs, whose arrays are never blocked.
FStatefulComputeEx compute_of(const std::string &op) {
  return attribute<FStatefulComputeEx>(op, "FStatefulComputeEx<cpu>");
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

extern "C" void register_operator(const char *name, int takes_blocks) {
  python_takes_blocks = takes_blocks;
  const auto compute = in_blocks(with_no_empty_input(compute_of("_backward_Custom")), 2);
  Op &backward = derive(std::string("_backward") + name, "_backward_Custom", compute);
  set(backward, "TIsBackward", true);
  set(backward, "TIsLayerOpBackward", true);
  set<nnvm::FMutateInputs>(backward, "FMutateInputs", [](const nnvm::NodeAttrs &) {
    return std::vector<uint32_t>{2, 3};  // after the gradient and the data
  });

  Op &forward = derive(name, "Custom", in_blocks(compute_of("Custom"), 1));
  inherit<FCreateOpState>(forward, "Custom", "FCreateOpState");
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
