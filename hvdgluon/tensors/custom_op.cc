// MXNet's Custom operator, for arrays that stay in oneDNN's blocked layout (custom_op.py).
//
// It is Custom in every respect but one. Where the data, and in backward its gradient, are blocked
// alike, Python gets them as they lie, with the shape (N, C / block, ..., block), and the result
// is blocked too. For Custom, MXNet reorders each array, and the next convolution reorders it back.

#include <mxnet/ndarray.h>
#include <mxnet/op_attr_types.h>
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
    } else if (req[0] == kAddTo) {
      output.ptr_->Reorder2Default();
    }
    for (int i = 0; i < count; i++)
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

// Not Op::set_attr. MXNet's wheels come from GCC 4.8, whose std::function passes the pointer that
// it needs in another way than later ones. Functions that take only references are safe.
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

Op &derive(const std::string &name, const std::string &parent, int data_count) {
  Op &op = dmlc::Registry<Op>::Get()->__REGISTER_OR_GET__(name);
  const Op *original = Op::Get(parent);
  op.arguments = original->arguments;
  op.attr_parser = original->attr_parser;
  op.get_num_inputs = original->get_num_inputs;
  op.get_num_outputs = original->get_num_outputs;
  inherit<FExecType>(op, parent, "FExecType");
  inherit<FInferStorageType>(op, parent, "FInferStorageType");
  inherit<FStatefulComputeEx>(op, parent, "FStatefulComputeEx<gpu>");
  const char *on_cpu = "FStatefulComputeEx<cpu>";
  set(op, on_cpu, in_blocks(attribute<FStatefulComputeEx>(parent, on_cpu), data_count));
  set(op, "TIsMKLDNN", true);
  return op;
}
}  // namespace

extern "C" void register_operator(const char *name) {
  Op &backward = derive(std::string("_backward") + name, "_backward_Custom", 2);
  set(backward, "TIsBackward", true);
  set(backward, "TIsLayerOpBackward", true);

  Op &forward = derive(name, "Custom", 1);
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
