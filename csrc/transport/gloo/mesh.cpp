#include "transport/gloo/mesh.h"

#include "base/interpreter.h"
#include "base/thread.h"

namespace frnccl {

// Gloo's destructor joins its workers. One may be waiting for the GIL, to free a tensor, or for a peer, until its
// timeout. So the GIL is released, and a mesh that is still busy is left to the end of the process.
Mesh::~Mesh() {
  interpreter().withoutGil([&] {
    if (pollUntil([&] { return *inFlight == 0; }, after(500ms))) {
      gloo_.reset();
    } else {
      gloo_.release();
    }
  });
}

}  // namespace frnccl
