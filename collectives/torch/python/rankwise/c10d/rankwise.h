// What the Rust library offers the backend. `src/c10d/interface.rs` is the other side.
//
// A function that can fail returns an error, or null. Whatever is returned by pointer belongs to the
// caller, who gives it to the function that releases its kind.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct RwGroup RwGroup;
typedef struct RwPending RwPending;
typedef struct RwError RwError;
typedef struct RwMemory RwMemory;
typedef struct RwReply RwReply;

enum RwKind {
    RW_BARRIER,
    RW_BROADCAST,
    RW_ALL_REDUCE,
    RW_REDUCE,
    RW_ALL_GATHER,
    RW_ALL_GATHER_IN_PLACE,
    RW_GATHER,
    RW_SCATTER,
    RW_REDUCE_SCATTER,
    RW_ALL_TO_ALL,
    RW_SEND,
    RW_RECV,
};

enum RwStoreCall { RW_SET, RW_GET, RW_ADD, RW_COMPARE_SET, RW_APPEND, RW_DELETE, RW_CHECK };

typedef struct {
    const char* data;
    size_t len;
} RwBytes;

// Contiguous elements.
typedef struct {
    void* data;
    size_t len;
    uint8_t dtype;  // From `RwApi::dtype`.
} RwSpan;

// A CUDA stream, or with a negative `device` the host.
typedef struct {
    int32_t device;
    void* handle;
} RwStream;

// One operation. No output overlaps another span of it.
typedef struct {
    uint8_t kind;
    uint8_t reduction;  // PyTorch's number, up to BXOR.
    int32_t peer;       // The root, or a message's other end. Negative receives from anyone.
    int64_t tag;
    const RwSpan* inputs;
    size_t input_count;
    const RwSpan* outputs;  // An operation in place has only these. Several are coalesced.
    size_t output_count;
    const size_t* counts;  // None for even parts, or each rank's. An all-to-all's are those sent, then those received.
    size_t count_count;
} RwStep;

// Numbers, and truth as 0 or 1, travel as decimal text. After a failure the reply is its reason.
typedef struct {
    void* context;
    bool (*call)(void* context, uint8_t call, RwBytes key, RwBytes first, RwBytes second, RwReply* reply);
    RwBytes host;  // Empty unless it is reached by TCP.
    uint16_t port;
} RwStore;

// Timeouts are in milliseconds, and zero or less is none.
typedef struct {
    size_t size;  // Of this table.

    // The code of the dtype that PyTorch calls `name`, or -1 if the library has none.
    int32_t (*dtype)(RwBytes name);

    // `job_ranks` says who the ranks are in a larger job.
    RwError* (*join)(const RwStore*, size_t rank, size_t size, const size_t* job_ranks, int64_t timeout, RwGroup**);
    // For ranks that different launchers may have started. `patience` limits the wait for them, if `timeout` is not to.
    RwError* (*join_apart)(const RwStore*, size_t rank, size_t size, int64_t patience, int64_t timeout, RwGroup**);
    RwError* (*subgroup)(const RwGroup*, const size_t* ranks, size_t count, int64_t timeout, RwGroup**);
    // A group of the same ranks, with an order of its own. All of them call it.
    RwError* (*twin)(const RwGroup*, RwGroup**);
    // `ranks`, which rise, are those that stay. If it `is_default`, errors then name ranks as the result numbers them.
    RwError* (*shrink)(const RwGroup*, const size_t* ranks, size_t count, int64_t timeout, bool is_default, RwGroup**);
    // The group that Python has offered on this thread, or null. Neither closing nor releasing it ends it.
    RwGroup* (*borrow)(void);
    // Makes a group like one that was borrowed.
    void (*disown)(const RwGroup*);
    // Leaves a group for Python to collect, and unless it is a loan, to close.
    void (*hand_over)(const RwGroup*, bool is_loan);
    bool (*are_same)(const RwGroup*, const RwGroup*);
    void (*reply)(RwReply*, RwBytes);
    int64_t (*timeout)(const RwGroup*);
    RwError* (*set_timeout)(const RwGroup*, int64_t timeout);
    bool (*has_failed)(const RwGroup*);
    bool (*uses_nccl)(const RwGroup*);
    bool (*is_capturing)(RwStream);
    // Whether all its ranks share memory.
    bool (*is_on_one_host)(const RwGroup*);
    RwError* (*shared_memory)(const RwGroup*, size_t bytes, void** data, RwMemory**);
    void (*release_memory)(RwMemory*);
    // Spends a place in the order on a collective that the backend has refused, so that peers notice.
    void (*refuse)(const RwGroup*);
    void (*abort)(const RwGroup*, RwBytes reason);
    RwError* (*close)(const RwGroup*);
    // Closes it, and reports nothing. Operations that don't end soon fail for this `reason`.
    RwError* (*leave)(const RwGroup*, RwBytes reason);
    void (*release_group)(RwGroup*);

    RwError* (*run)(const RwGroup*, const RwStep*, size_t count, RwStream, int64_t timeout);
    // Sums `factor` times the parts, which are on the host. To peers it is an all-reduce of one span.
    RwError* (*sum_concatenated)(const RwGroup*, const RwSpan* parts, size_t count, double factor);
    // If it `is_blocking`, `precede` follows at once for the same stream.
    RwError* (*start)(const RwGroup*, const RwStep*, size_t count, RwStream, bool is_blocking, RwPending**);
    // Calls `task` in the group's order. It may call `run` for the host.
    RwError* (*start_task)(const RwGroup*, RwError* (*task)(void*), void* context, size_t bytes, RwPending**);

    bool (*is_completed)(const RwPending*);
    // These two fail only if the wait does. `precede` makes the stream wait, and the host only if it must.
    RwError* (*wait)(const RwPending*, int64_t timeout);
    RwError* (*precede)(const RwPending*, RwStream);
    RwError* (*error)(const RwPending*);
    int64_t (*source)(const RwPending*);
    // False if Python has gone, or this is a forked child. No callback will then be called.
    bool (*is_attended)(const RwPending*);
    // Calls `callback` once, on a thread that may block. It must not take the GIL unless it `may_release`.
    void (*when_completed)(const RwPending*, void (*callback)(void*, bool may_release), void* context);
    // Its spans are borrowed, so the operation must have ended, or their stream be waiting for it.
    void (*release_pending)(RwPending*);

    RwError* (*refusal)(RwBytes reason);
    // Its text, which the program is about to get. Empty if a signal handler's exception is to be raised.
    RwBytes (*show)(RwError*);
    void (*release_error)(RwError*);
} RwApi;
