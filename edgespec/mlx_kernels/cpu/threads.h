// One pool of threads for all kernels. Its workers sleep when there is nothing to do.
#pragma once

namespace edgespec {

// EDGESPEC_THREADS, or else the physical cores that this process may use.
int thread_count();

void run_tasks(int count, void (*task)(const void* context, int index), const void* context);

// Calls body(i) for each i below count, and returns when all are done. The body must not throw, and what it computes
// must not depend on which thread runs it. A call from inside a body runs on that thread alone.
template <class Body>
void parallel_for(int count, const Body& body) {
  run_tasks(count, [](const void* context, int index) { (*static_cast<const Body*>(context))(index); }, &body);
}

}  // namespace edgespec
