// oneCCL's all-reduce, for mpi_bench.c built with -DONECCL. MPI starts the ranks and times them.
#include <mpi.h>

#include <oneapi/ccl.hpp>
#include <optional>

static std::optional<ccl::communicator> world;

extern "C" void start(int *argc, char ***argv) {
  int provided, rank, ranks;
  ccl::init();
  MPI_Init_thread(argc, argv, MPI_THREAD_MULTIPLE, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  auto store = rank == 0 ? ccl::create_main_kvs() : nullptr;
  auto address = store ? store->get_address() : ccl::kvs::address_type{};
  MPI_Bcast(address.data(), address.size(), MPI_BYTE, 0, MPI_COMM_WORLD);
  world = ccl::create_communicator(ranks, rank, store ? store : ccl::create_kvs(address));
}

extern "C" void all_reduce(float *data, int count) {
  ccl::allreduce(data, data, count, ccl::reduction::sum, *world).wait();
}

extern "C" void finish() {
  world.reset();
  MPI_Finalize();
}
