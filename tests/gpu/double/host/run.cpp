// Runs the threads of a kernel that was compiled for the host, and checks each of their accesses.
//
// Threads run one after another on one stack. One that stops at a barrier keeps that stack, and the
// next starts on another. The compiler puts a call to this file before every load and store.

#include "run.h"

#include <link.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>

#include <cstdint>
#include <deque>
#include <vector>

__thread Index threadIdx, blockIdx, blockDim, gridDim;

struct Bound {
    void (*run)(const void*);
    std::vector<char> bytes;
};

namespace {

constexpr int ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719;
constexpr size_t STACK_BYTES = 64 << 10;

struct Range {
    uintptr_t start, end;
    bool has(uintptr_t at, size_t len) const { return start <= at && at < end && len <= end - at; }
};

// Lets the host touch the device memory at an address, and gives its range. False if it may not.
using Open = bool (*)(void* windows, uintptr_t at, size_t len, bool writes, Range* range);

struct Barrier {
    unsigned members = 0, arrived = 0, round = 0;

    void release_if_full() {
        if (arrived == members) arrived = 0, round++;
    }
};

struct Fiber {
    ucontext_t context;
    // What it waits for, unless it has ended.
    Barrier* barrier = nullptr;
    unsigned round = 0, thread = 0;
};

struct Launch {
    const Bound* bound;
    Open open;
    void* windows;
    Range stacks;
    // Where it may read, and where it may write.
    std::vector<Range> allowed[2];
    ucontext_t scheduler;
    std::deque<Fiber> fibers;
    Fiber* running;
    unsigned next_thread;
    Barrier block, warps[32];
    unsigned long long offered[1024];
    int fault;
};

__thread Launch* launch;

[[noreturn]] void fail(int code) {
    launch->fault = code;
    setcontext(&launch->scheduler);
    __builtin_unreachable();
}

inline void check(uintptr_t at, size_t len, bool writes) {
    Launch& now = *launch;
    if (now.stacks.has(at, len)) return;
    auto& allowed = now.allowed[writes];
    for (auto range = allowed.rbegin(); range != allowed.rend(); ++range) {
        if (range->has(at, len)) return;
    }
    Range range;
    if (!now.open(now.windows, at, len, writes, &range)) fail(ILLEGAL_ADDRESS);
    allowed.push_back(range);
}

void wait_at(Barrier& barrier) {
    Fiber& fiber = *launch->running;
    fiber.barrier = &barrier, fiber.round = barrier.round, fiber.thread = threadIdx.x;
    barrier.arrived++;
    barrier.release_if_full();
    swapcontext(&fiber.context, &launch->scheduler);
}

// The body of a fiber, which runs threads until none is left to start.
void run_threads() {
    Launch& now = *launch;
    while (now.next_thread < blockDim.x) {
        threadIdx.x = now.next_thread++;
        now.bound->run(now.bound->bytes.data());
        for (Barrier* barrier : {&now.block, &now.warps[threadIdx.x / WARP_THREADS]}) {
            barrier->members--;
            barrier->release_if_full();
        }
    }
    now.running->barrier = nullptr;
}

void resume(Fiber& fiber) {
    launch->running = &fiber;
    threadIdx.x = fiber.thread;
    swapcontext(&launch->scheduler, &fiber.context);
}

void run_block() {
    Launch& now = *launch;
    now.next_thread = 0, now.block.members = blockDim.x;
    for (unsigned thread = 0; thread < blockDim.x; thread++) now.warps[thread / WARP_THREADS].members++;
    for (now.fibers.clear(); now.next_thread < blockDim.x && !now.fault;) {
        const uintptr_t stack = now.stacks.start + now.fibers.size() * STACK_BYTES;
        Fiber& fiber = now.fibers.emplace_back();
        getcontext(&fiber.context);
        fiber.context.uc_stack = {(void*)stack, 0, STACK_BYTES};
        fiber.context.uc_link = &now.scheduler;
        makecontext(&fiber.context, run_threads, 0);
        resume(fiber);
    }
    while (now.block.members && !now.fault) {
        bool has_moved = false;
        for (Fiber& fiber : now.fibers) {
            if (now.fault || !fiber.barrier || fiber.barrier->round == fiber.round) continue;
            has_moved = true;
            resume(fiber);
        }
        // Its threads wait at different barriers.
        if (!has_moved) now.fault = LAUNCH_FAILED;
    }
}

// A kernel's constants lie in this library, and its shared memory in this thread's part of it.
int allow_own_memory(dl_phdr_info* library, size_t, void*) {
    std::vector<Range> own;
    bool is_this = false;
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const auto& part = library->dlpi_phdr[i];
        if (part.p_type != PT_TLS && part.p_type != PT_LOAD) continue;
        const uintptr_t start =
            part.p_type == PT_TLS ? (uintptr_t)library->dlpi_tls_data : library->dlpi_addr + part.p_vaddr;
        own.push_back({start, start + part.p_memsz});
        is_this |= own.back().has((uintptr_t)&run_block, 1);
    }
    if (is_this) launch->allowed[0] = launch->allowed[1] = own;
    return is_this;
}

}  // namespace

void __syncthreads() { wait_at(launch->block); }

unsigned long long swap_in_warp(unsigned long long value, unsigned lanes) {
    Barrier& warp = launch->warps[threadIdx.x / WARP_THREADS];
    launch->offered[threadIdx.x] = value;
    wait_at(warp);
    value = launch->offered[threadIdx.x ^ lanes];
    wait_at(warp);
    return value;
}

void __nanosleep(unsigned nanoseconds) {
    const timespec time = {0, nanoseconds};
    nanosleep(&time, nullptr);
}

unsigned long long host_clock_ns() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1'000'000'000ull + now.tv_nsec;
}

Bound* new_bound(void (*run)(const void*), const void* bytes, size_t len) {
    return new Bound{run, {(const char*)bytes, (const char*)bytes + len}};
}

extern "C" {

// Gives zero, or the `CUresult` of the first fault.
int run_bound(const Bound* bound, unsigned blocks, unsigned threads, Open open, void* windows) {
    const size_t len = threads * STACK_BYTES;
    void* stacks = mmap(0, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stacks == MAP_FAILED) return LAUNCH_FAILED;
    Launch now = {bound, open, windows, {(uintptr_t)stacks, (uintptr_t)stacks + len}};
    launch = &now, gridDim = {blocks, 1, 1}, blockDim = {threads, 1, 1};
    dl_iterate_phdr(allow_own_memory, nullptr);
    const uintptr_t arguments = (uintptr_t)bound->bytes.data();
    now.allowed[0].push_back({arguments, arguments + bound->bytes.size()});
    for (blockIdx.x = 0; blockIdx.x < blocks && !now.fault; blockIdx.x++) run_block();
    launch = nullptr;
    munmap(stacks, len);
    return now.fault;
}

void free_bound(Bound* bound) { delete bound; }

// Outside a launch, the accesses are those that copy a kernel's arguments.
#define CHECK(name, size, parameters...)                                                 \
    void __asan_load##name##_noabort(parameters) { if (launch) check(at, size, false); } \
    void __asan_store##name##_noabort(parameters) { if (launch) check(at, size, true); }

CHECK(1, 1, uintptr_t at) CHECK(2, 2, uintptr_t at) CHECK(4, 4, uintptr_t at)
CHECK(8, 8, uintptr_t at) CHECK(16, 16, uintptr_t at) CHECK(N, len, uintptr_t at, size_t len)

void __asan_handle_no_return() {}
void __ubsan_handle_type_mismatch_v1(void*, uintptr_t) { fail(MISALIGNED_ADDRESS); }

}  // extern "C"
