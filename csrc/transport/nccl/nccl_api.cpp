#include "transport/nccl/nccl_api.h"

#include <stdexcept>

#include "base/text.h"
#include "transport/nccl/loaded_library.h"

namespace frnccl::nccl {
namespace {

template <class Function>
void require(Function*& function, const char* name) {
  findLoaded(function, name, {"libnccl.so.2", "libtorch_cuda.so"});
  if (!function) {
    throw std::runtime_error(concat("this torch has loaded no NCCL with ", name, ": frnccl needs NCCL 2.23 or newer"));
  }
}

Api load() {
  Api api{};
#define REQUIRE(name) require(api.name, "nccl" #name)
  REQUIRE(GetVersion);
  REQUIRE(GetErrorString);
  REQUIRE(GetLastError);
  REQUIRE(GetUniqueId);
  REQUIRE(CommInitRankConfig);
  REQUIRE(CommInitRankScalable);
  REQUIRE(CommSplit);
  REQUIRE(CommGetAsyncError);
  REQUIRE(CommFinalize);
  REQUIRE(CommDestroy);
  REQUIRE(CommAbort);
  REQUIRE(GroupStart);
  REQUIRE(GroupEnd);
  REQUIRE(AllReduce);
  REQUIRE(Reduce);
  REQUIRE(ReduceScatter);
  REQUIRE(Broadcast);
  REQUIRE(AllGather);
  REQUIRE(Send);
  REQUIRE(Recv);
  REQUIRE(RedOpCreatePreMulSum);
  REQUIRE(RedOpDestroy);
#undef REQUIRE
  return api;
}

}  // namespace

const Api& api() {
  static const Api loaded = load();
  return loaded;
}

std::string describe(Result result) {
  const char* last = api().GetLastError(nullptr);
  bool hasLast = last && *last;
  return concat(api().GetErrorString(result), hasLast ? ". NCCL's last warning: " : "", hasLast ? last : "");
}

void check(Result result, const char* call) {
  if (result != Result::Success) {
    throw std::runtime_error(concat(call, ": ", describe(result)));
  }
}

}  // namespace frnccl::nccl
