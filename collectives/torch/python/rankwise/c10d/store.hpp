// PyTorch's store, for the library to meet through.
#pragma once

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "api.hpp"

namespace rankwise {

inline std::string ask(c10d::Store& store, uint8_t call, const std::string& key, RwBytes first, RwBytes second) {
    const auto value = [](RwBytes it) { return std::vector<uint8_t>(it.data, it.data + it.len); };
    const auto text = [](const std::vector<uint8_t>& it) { return std::string(it.begin(), it.end()); };
    switch (call) {
        case RW_SET: store.set(key, value(first)); return "";
        case RW_GET: return text(store.get(key));
        case RW_ADD: return std::to_string(store.add(key, std::stoll(std::string(first.data, first.len))));
        case RW_COMPARE_SET: return text(store.compareSet(key, value(first), value(second)));
        case RW_APPEND: store.append(key, value(first)); return "";
        case RW_DELETE: return std::to_string(store.deleteKey(key));
        default: return std::to_string(store.check({key}));
    }
}

// It borrows `store`.
inline RwStore raw(c10d::Store& store) {
    const auto call = [](void* context, uint8_t call, RwBytes key, RwBytes first, RwBytes second, RwReply* reply) {
        try {
            api->reply(reply,
                       bytes(ask(*static_cast<c10d::Store*>(context), call, {key.data, key.len}, first, second)));
            return true;
        } catch (const c10::Error& error) {
            api->reply(reply, bytes(error.what_without_backtrace()));
        } catch (const std::exception& error) {
            api->reply(reply, bytes(error.what()));
        }
        return false;
    };
    auto* prefixed = dynamic_cast<c10d::PrefixStore*>(&store);
    const auto* tcp = dynamic_cast<c10d::TCPStore*>(prefixed ? prefixed->getUnderlyingNonPrefixStore().get() : &store);
    return {&store, call, tcp ? bytes(tcp->getHost()) : RwBytes{}, tcp ? tcp->getPort() : uint16_t(0)};
}

}  // namespace rankwise
