#include "exchange.h"

#include <cstring>
#include <list>
#include <numeric>

#include "reduce.h"

namespace gpusim {
namespace {

using Messages = std::vector<std::string>;

// Waits for several sets of messages at once, and handles each set when it is whole.
class Inbox {
 public:
  // If `handle` returns false, the set never counts as done: the operation hangs.
  void expect(ncclComm& comm, const char* channel, const std::vector<int>& sources,
              std::function<bool(Messages&)> handle = nullptr) {
    Entry& entry = entries_.emplace_back(Entry{&comm, std::move(handle)});
    for (int source : sources)
      entry.claims.push_back(comm.mailbox->expect(channel, source));
  }

  // Returns false if one of the communicators, or `parent`, is aborted first.
  bool wait(const ncclComm* parent = nullptr) {
    bool aborted = false;
    pollUntil([&] {
      aborted = parent && parent->aborted;
      for (Entry& entry : entries_)
        aborted |= entry.comm->aborted;
      if (!aborted)
        entries_.remove_if(advance);
      return aborted || entries_.empty();
    });
    return !aborted;
  }

 private:
  struct Entry {
    ncclComm* comm;
    std::function<bool(Messages&)> handle;
    std::vector<std::string> claims = {};
    Messages messages = {};
    bool stuck = false;
  };

  static bool advance(Entry& entry) {
    while (entry.messages.size() < entry.claims.size()) {
      auto message = Mailbox::take(entry.claims[entry.messages.size()]);
      if (!message)
        return false;
      entry.messages.push_back(std::move(*message));
    }
    if (!entry.stuck && entry.handle)
      entry.stuck = !entry.handle(entry.messages);
    return !entry.stuck;
  }

  std::list<Entry> entries_;
};

std::vector<int> allRanks(const ncclComm& comm) {
  std::vector<int> ranks(comm.size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

size_t chunkBytes(const Op& op) {
  return op.count * typeSize(op.type);
}

size_t inputChunks(const Op& op) {
  bool isRoot = op.comm->rank == op.peer;
  switch (op.kind) {
    case Kind::Broadcast:
      return isRoot;
    case Kind::Scatter:
      return isRoot * op.comm->size;
    case Kind::ReduceScatter:
    case Kind::AlltoAll:
      return op.comm->size;
    default:
      return 1;
  }
}

// The first line of a message: everything that the ranks must agree on.
std::string signature(const Op& op) {
  if (op.isP2P())
    return format("send/recv of %zu bytes\n", chunkBytes(op));
  return format("%s(count=%zu, type=%d, op=%d, root=%d)\n", op.call, op.count, op.type,
                std::min<int>(op.reduction, ncclNumOps), op.peer);
}

std::string message(const Op& op) {
  std::string text = signature(op);
  size_t header = text.size();
  text.append(static_cast<const char*>(op.input), inputChunks(op) * chunkBytes(op));
  if (op.preMulScalar != 1)
    scale(&text[header], inputChunks(op) * op.count, op.type, op.preMulScalar);
  return text;
}

void writeOutput(const Op& op, std::vector<const char*> inputs) {
  size_t bytes = chunkBytes(op);
  char* output = static_cast<char*>(op.output);
  if ((op.kind == Kind::Reduce || op.kind == Kind::Gather) && op.comm->rank != op.peer)
    return;
  if (op.kind == Kind::Broadcast || op.kind == Kind::Scatter)
    inputs = {inputs[op.peer]};
  if (op.kind == Kind::ReduceScatter || op.kind == Kind::AlltoAll || op.kind == Kind::Scatter) {
    for (const char*& input : inputs)
      input += op.comm->rank * bytes;
  }
  if (op.kind == Kind::AllReduce || op.kind == Kind::Reduce || op.kind == Kind::ReduceScatter) {
    reduce(output, inputs, op.count, op.type, op.reduction);
  } else {
    for (const char* input : inputs)
      output = std::copy_n(input, bytes, output);
  }
}

// NCCL leaves mismatched calls undefined. Here they hang, as they usually do.
bool deliver(const Op& op, const Messages& messages) {
  std::string mine = signature(op);
  std::vector<const char*> inputs;
  for (const std::string& text : messages) {
    std::string theirs = text.substr(0, text.find('\n') + 1);
    if (theirs != mine) {
      mine.pop_back();
      theirs.pop_back();
      warn(format("rank %d of communicator %s hangs: its %s met %s", op.comm->rank, op.comm->name.c_str(), mine.c_str(),
                  theirs.c_str()));
      return false;
    }
    inputs.push_back(text.data() + mine.size());
  }
  writeOutput(op, inputs);
  return true;
}

bool needsReceipt(const Op& op) {
  return chunkBytes(op) > options().bufferedSendBytes;
}

}  // namespace

std::optional<Messages> gatherFromAll(ncclComm& comm, const char* channel, const std::string& mine,
                                      const ncclComm* parent) {
  std::optional<Messages> result;
  Inbox inbox;
  comm.mailbox->post(channel, allRanks(comm), mine);
  inbox.expect(comm, channel, allRanks(comm), [&](Messages& messages) {
    result = std::move(messages);
    return true;
  });
  inbox.wait(parent);
  return result;
}

bool connect(const std::vector<Op>& ops) {
  Inbox inbox;
  for (const Op& op : ops) {
    ncclComm& comm = *op.comm;
    const char* mine = op.kind == Kind::Send ? "sender" : op.kind == Kind::Recv ? "receiver" : "member";
    const char* theirs = op.kind == Kind::Send ? "receiver" : op.kind == Kind::Recv ? "sender" : "member";
    if (!comm.connections.insert(op.isP2P() ? mine + std::to_string(op.peer) : mine).second)
      continue;
    std::vector<int> peers = op.isP2P() ? std::vector{op.peer} : allRanks(comm);
    comm.mailbox->post(mine, peers, "");
    inbox.expect(comm, theirs, peers);
  }
  return inbox.wait();
}

void execute(const std::vector<Op>& ops) {
  ncclComm& comm = *ops.front().comm;
  auto deadline = Clock::now() + options().latency;
  pollUntil([&] { return comm.aborted || Clock::now() >= deadline; });
  if (comm.aborted)
    return;

  Inbox inbox;
  for (const Op& op : ops) {
    if (op.kind == Kind::Send) {
      comm.mailbox->post("data", {op.peer}, message(op));
      if (needsReceipt(op))
        inbox.expect(comm, "receipt", {op.peer});
    } else if (op.kind == Kind::Recv) {
      inbox.expect(comm, "data", {op.peer}, [&](Messages& messages) {
        if (!deliver(op, messages))
          return false;
        if (needsReceipt(op))
          comm.mailbox->post("receipt", {op.peer}, "");
        return true;
      });
    } else {
      comm.mailbox->post("collective", allRanks(comm), message(op));
      inbox.expect(comm, "collective", allRanks(comm), [&](Messages& messages) { return deliver(op, messages); });
    }
  }
  inbox.wait();
}

}  // namespace gpusim
