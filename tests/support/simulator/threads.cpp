// One cluster at a time, each of its threads a fibre. Warps take turns in a random order that is the same in every run.
#include <signal.h>
#include <ucontext.h>

#include <cstring>
#include <deque>
#include <memory>
#include <random>
#include <vector>

#include "threads.h"

namespace sim {

uint3 thread_index, block_index, block_size, grid_size;
u8* block_shared;

namespace {

constexpr u32 FIRST_ADDRESS = 1024, SHARED_ROOM = 228 * 1024, STACK_BYTES = 64 * 1024, MOST_RANKS = 8;

// For the compiler's own setjmp, which saves far less than the C library's. `noipa` keeps callers from
// assuming anything about what happens in between.
using Place = void* [5];
[[noreturn, gnu::noipa]] void jump(Place place) { __builtin_longjmp(place, 1); }

struct Meeting {
  u32 arrived = 0, round = 0;
};

struct Warp {
  Meeting meeting;
  Slot slots[2][32];
};

struct Block {
  uint3 index;
  u32 running;
  Meeting named[16];
  u32 voted[2];  // one more than the last even and odd round of barrier 0 in which a thread voted yes
};

struct Thread {
  Place state;
  u32 index, rank, cluster_round;
  Warp* warp;
  bool started = false, done = false;
  const u32* watched = nullptr;  // the thread sleeps until this word changes
  u32 seen = 0;
  std::deque<std::vector<Work>> groups = {{}};
};

struct Barrier {
  u32 phase : 1, arrivals : 15, missing : 16;
  int bytes;
};

alignas(1024) u8 memories[MOST_RANKS][SHARED_ROOM];
std::vector<Block> blocks;
std::vector<Work> in_flight;
std::minstd_rand chance;
Meeting cluster;
Thread* current;
Place scheduler;
const char* failure;
u32 shared_bytes, cluster_threads, polls;
void (*kernel)(const void*);
const void* arguments;

[[gnu::noipa]] void yield(const u32* until_changed = nullptr) {
  current->watched = until_changed, current->seen = until_changed ? *until_changed : 0;
  if (!__builtin_setjmp(current->state)) jump(scheduler);
}

void meet(Meeting& meeting, u32 count) {
  if (++meeting.arrived < count) return yield(&meeting.round);
  meeting.arrived = 0, ++meeting.round;
}

void run_thread() {
  kernel(arguments);
  commit_copies();
  wait_for_copies(0);
  current->done = true;
  Block& block = blocks[current->rank];
  if (--block.running == block.named[0].arrived) block.named[0].arrived = 0, ++block.named[0].round;
  jump(scheduler);
}

[[gnu::noipa]] void resume(Thread& thread, u8* stack) {
  current = &thread;
  thread_index = {thread.index}, block_index = blocks[thread.rank].index, block_shared = memories[thread.rank];
  if (__builtin_setjmp(scheduler)) return;
  if (thread.started) jump(thread.state);
  thread.started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack, .ss_size = STACK_BYTES};
  makecontext(&context, run_thread, 0);
  setcontext(&context);
}

[[gnu::noipa]] void land_one() {
  std::swap(in_flight[chance() % in_flight.size()], in_flight.back());
  static Work work;
  work = std::move(in_flight.back());
  in_flight.pop_back();
  if (!__builtin_setjmp(scheduler)) work();
}

void run_cluster(u32 threads_a_block, u8* stacks) {
  std::vector<Warp> warps(cluster_threads / 32);
  std::vector<Thread> threads(cluster_threads);
  for (u32 i = 0; i < cluster_threads; ++i) {
    threads[i].index = i % threads_a_block, threads[i].rank = i / threads_a_block, threads[i].warp = &warps[i / 32];
  }
  // Gives each lane of a warp that can run one turn.
  auto step = [&](u32 warp) {
    bool moved = false;
    for (u32 i = 32 * warp; i < 32 * warp + 32 && !failure; ++i) {
      Thread& thread = threads[i];
      if (thread.done || (thread.watched && *thread.watched == thread.seen)) continue;
      resume(thread, stacks + u64(i) * STACK_BYTES), moved = true;
    }
    return moved;
  };
  while (!failure) {
    bool moved = false;
    for (u32 i = 0, first = chance(); i < warps.size() && !moved; ++i) {
      for (int turns = 1 << chance() % 12; turns && step((first + i) % warps.size()); --turns) moved = true;
    }
    if (!moved && in_flight.empty()) break;
    for (u32 count = moved ? chance() % 8 == 0 : 1 + in_flight.size() / 8; count && in_flight.size(); --count)
      land_one();
  }
  for (Thread& thread : threads) {
    if (!thread.done && !failure) failure = "deadlock: every thread waits";
  }
}

Barrier& barrier_at(u32 address) {
  if (!blocks.at(address >> 24).running) fault("a barrier of a block that has exited");
  return *reinterpret_cast<Barrier*>(shared(address, 8, 8));
}

void settle(Barrier& barrier) {
  if (!barrier.missing && !barrier.bytes) barrier.phase ^= 1, barrier.missing = barrier.arrivals;
}

}  // namespace

void fault(const char* what) {
  failure = what;
  jump(scheduler);
}

u32 address_of(const void* pointer) {
  return in_block(FIRST_ADDRESS + (static_cast<const u8*>(pointer) - block_shared), current->rank);
}

u8* shared(u32 address, u32 bytes, u32 alignment) {
  const u32 offset = (address & 0xffffff) - FIRST_ADDRESS;
  if (address >> 24 >= blocks.size() || u64(offset) + bytes > shared_bytes) fault("an access outside shared memory");
  if (address % alignment) fault("a misaligned access to shared memory");
  return memories[address >> 24] + offset;
}

const Slot* exchange(const void* data, int bytes) {
  Warp& warp = *current->warp;
  Slot* slots = warp.slots[warp.meeting.round % 2];
  Slot* own = &slots[current->index % 32];
  for (int word = 0; word < bytes / 4; ++word) own->words[word] = static_cast<const volatile u32*>(data)[word];
  meet(warp.meeting, 32);
  return slots;
}

void sync_block(int name, int threads) {
  Block& block = blocks[current->rank];
  meet(block.named[name], threads ? threads : block.running);
}

bool any_in_block(bool vote) {
  Block& block = blocks[current->rank];
  const u32 round = block.named[0].round;
  if (vote) block.voted[round % 2] = round + 1;
  sync_block(0, 0);
  return block.voted[round % 2] == round + 1;
}

void arrive_at_cluster() {
  current->cluster_round = cluster.round;
  if (++cluster.arrived == cluster_threads) cluster.arrived = 0, ++cluster.round;
}

void wait_for_cluster() {
  if (cluster.round == current->cluster_round) yield(&cluster.round);
}

void sleep() { yield(); }

void poll() {
  if (++polls > 1 << 24) fault("deadlock: a block waits for one that has not started");
}

void init_barrier(u32 address, int arrivals) { barrier_at(address) = {0, u32(arrivals), u32(arrivals), 0}; }

void arrive(u32 address, int expected_bytes) {
  Barrier& barrier = barrier_at(address);
  if (!barrier.missing) fault("a barrier got too many arrivals");
  barrier.bytes += expected_bytes, --barrier.missing;
  settle(barrier);
}

void count_bytes(u32 address, int bytes) {
  Barrier& barrier = barrier_at(address);
  barrier.bytes -= bytes;
  settle(barrier);
}

bool wait(u32 address, u32 parity) {
  Barrier& barrier = barrier_at(address);
  if (barrier.phase == parity) yield(reinterpret_cast<u32*>(&barrier));
  return barrier.phase != parity;
}

void later(Work work) { in_flight.push_back(std::move(work)); }
void defer(Work work) { current->groups.back().push_back(std::move(work)); }
void commit_copies() { current->groups.emplace_back(); }

void wait_for_copies(u32 pending) {
  for (auto& groups = current->groups; groups.size() > pending + 1; groups.pop_front()) {
    for (Work& work : groups.front()) work();
  }
}

void arrive_after_copies(u32 barrier) {
  later([barrier, copies = std::move(current->groups.back())] {
    for (const Work& work : copies) work();
    arrive(barrier, 0);
  });
  current->groups.back().clear();
}

// Runs the clusters in this order, and returns what went wrong, if anything. Shared memory starts as bytes of 0xff,
// which are NaN in every type.
extern "C" const char* launch(void (*entry)(const void*), const void* packed, u32 width, u32 height, u32 threads,
                              u32 bytes, u32 ranks, const u32* order) {
  kernel = entry, arguments = packed, shared_bytes = bytes, cluster_threads = ranks * threads;
  block_size = {threads, 1, 1}, grid_size = {width, height, 1}, failure = nullptr;
  if (threads % 32 || threads > 1024 || ranks > MOST_RANKS || width % ranks) return "the launch is invalid";
  chance.seed();
  static const auto stacks = std::make_unique_for_overwrite<u8[]>(u64(MOST_RANKS) * 1024 * STACK_BYTES);
  // Kernels are built with -fsanitize=alignment, and trap on a misaligned access: by SIGILL, or on Arm by SIGTRAP.
  struct sigaction trap = {}, before[2];
  trap.sa_handler = [](int) { fault("a misaligned access"); }, trap.sa_flags = SA_NODEFER;
  sigaction(SIGILL, &trap, &before[0]), sigaction(SIGTRAP, &trap, &before[1]);
  for (u32 turn = 0; turn < width * height / ranks && !failure; ++turn) {
    const u32 first = order[turn] * ranks;
    blocks.clear(), in_flight.clear(), cluster = {}, polls = 0;
    for (u32 rank = 0; rank < ranks; ++rank) {
      blocks.push_back({{(first + rank) % width, first / width, 0}, threads});
      std::memset(memories[rank], 0xff, bytes);
    }
    run_cluster(threads, stacks.get());
  }
  sigaction(SIGILL, &before[0], nullptr), sigaction(SIGTRAP, &before[1], nullptr);
  return failure;
}

}  // namespace sim
