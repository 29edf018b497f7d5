// The C interface with owners and exceptions.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/Stream.h>
#include <c10/util/Exception.h>

#include <memory>
#include <optional>
#include <stdexcept>
#include <string_view>

#include "rankwise.h"

namespace rankwise {

// Set once, when Python loads this library.
inline const RwApi* api = nullptr;

struct Release {
    void operator()(RwGroup* it) const { api->release_group(it); }
    void operator()(RwPending* it) const { api->release_pending(it); }
    void operator()(RwError* it) const { api->release_error(it); }
};

template <typename T>
using Owned = std::unique_ptr<T, Release>;

inline RwBytes bytes(std::string_view text) { return {text.data(), text.size()}; }

inline RwStream raw(const std::optional<c10::Stream>& stream) {
    return stream ? RwStream{stream->device_index(), stream->native_handle()} : RwStream{-1, nullptr};
}

// A call's arguments are wrong, and the group goes on.
struct Refusal : std::runtime_error {
    using std::runtime_error::runtime_error;
};

template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
    throw Refusal(c10::str(parts...));
}

// The library's error, on its way out of a task or to `raise`.
struct Failed {
    RwError* error;
};

inline void pass_on(RwError* error) {
    if (error) throw Failed{error};
}

// Gives the program an error.
[[noreturn]] inline void raise(RwError* error) {
    const Owned<RwError> owned(error);
    const RwBytes text = api->show(error);
    if (text.len == 0) {
        // This operator is written in Python, so its exception comes through as it is.
        torch::jit::Stack stack;
        c10::Dispatcher::singleton().findSchemaOrThrow("rankwise::raise_interruption", "").callBoxed(stack);
    }
    C10_THROW_ERROR(DistBackendError, std::string(text.data, text.len));
}

[[noreturn]] inline void raise(std::string_view reason) { raise(api->refusal(bytes(reason))); }

inline void check(RwError* error) {
    if (error) raise(error);
}

}  // namespace rankwise
