// NCCL API: collectives, send and receive.
#include "group.h"
#include "reduce.h"

using namespace gpusim;

namespace {

ncclResult_t check(const Op& op) {
  if (auto error = checkReady(op.comm, op.call))
    return error;
  bool hasPeer = op.isP2P() || op.kind == Kind::Broadcast || op.kind == Kind::Reduce || op.kind == Kind::Gather ||
                 op.kind == Kind::Scatter;
  const char* problem = nullptr;
  if (op.comm->finalized)
    problem = "the communicator is finalized";
  if (hasPeer && (op.peer < 0 || op.peer >= op.comm->size))
    problem = "invalid root or peer";
  if (typeSize(op.type) == 0)
    problem = "invalid data type";
  if (op.reduction >= ncclNumOps + op.comm->preMulScalars.size())
    problem = "invalid reduction";
  if (problem)
    return reject(ncclInvalidArgument, format("%s: %s", op.call, problem));
  if (op.stream->device != op.comm->device) {
    return reject(ncclUnhandledCudaError, format("%s: the stream is on another device", op.call));
  }
  return ncclSuccess;
}

ncclResult_t enqueue(Op op, cudaStream_t stream) {
  op.stream = &Stream::from(stream);
  if (!options().logDir.empty()) {
    logCall(
        op.call, op.comm,
        format(R"(, "stream": %d, "priority": %d, "count": %zu, "type": %d, "op": %d, "peer": %d, "group_depth": %d)",
               op.stream->id, op.stream->priority, op.count, op.type, op.reduction, op.peer, groupDepth()));
  }
  if (auto error = check(op))
    return failGroup(error);
  if (options().instant || (op.count == 0 && !op.isP2P()))
    return ncclSuccess;
  if (op.reduction >= ncclNumOps)
    op.preMulScalar = op.comm->preMulScalars[op.reduction - ncclNumOps];
  return submit(op);
}

}  // namespace

GPUSIM_API ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                      ncclComm_t comm, cudaStream_t stream) {
  return enqueue({__func__, Kind::AllReduce, comm, in, out, count, type, op}, stream);
}

GPUSIM_API ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                   int root, ncclComm_t comm, cudaStream_t stream) {
  return enqueue({__func__, Kind::Reduce, comm, in, out, count, type, op, root}, stream);
}

GPUSIM_API ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                          ncclComm_t comm, cudaStream_t stream) {
  return enqueue({__func__, Kind::ReduceScatter, comm, in, out, count, type, op}, stream);
}

GPUSIM_API ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                                      ncclComm_t comm, cudaStream_t stream) {
  return enqueue({__func__, Kind::Broadcast, comm, in, out, count, type, ncclSum, root}, stream);
}

GPUSIM_API ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                                  cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

GPUSIM_API ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                                      cudaStream_t stream) {
  return enqueue({__func__, Kind::AllGather, comm, in, out, count, type}, stream);
}

GPUSIM_API ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                                     cudaStream_t stream) {
  return enqueue({__func__, Kind::AlltoAll, comm, in, out, count, type}, stream);
}

GPUSIM_API ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                                   ncclComm_t comm, cudaStream_t stream) {
  return enqueue({__func__, Kind::Gather, comm, in, out, count, type, ncclSum, root}, stream);
}

GPUSIM_API ncclResult_t ncclScatter(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                                    ncclComm_t comm, cudaStream_t stream) {
  return enqueue({__func__, Kind::Scatter, comm, in, out, count, type, ncclSum, root}, stream);
}

GPUSIM_API ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                                 cudaStream_t stream) {
  return enqueue({__func__, Kind::Send, comm, in, nullptr, count, type, ncclSum, peer}, stream);
}

GPUSIM_API ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                                 cudaStream_t stream) {
  return enqueue({__func__, Kind::Recv, comm, nullptr, out, count, type, ncclSum, peer}, stream);
}

// NCCL reads a scalar in device memory when the collective runs; this reads it at once.
GPUSIM_API ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                                 ncclScalarResidence_t, ncclComm_t comm) {
  if (auto error = checkReady(comm, __func__))
    return error;
  *op = static_cast<ncclRedOp_t>(ncclNumOps + comm->preMulScalars.size());
  comm->preMulScalars.push_back(readScalar(scalar, type));
  return ncclSuccess;
}

GPUSIM_API ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) {
  return ncclSuccess;
}
