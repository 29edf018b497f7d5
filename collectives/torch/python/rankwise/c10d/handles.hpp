// The handles by which the members of a reconfigured group name each other.
#pragma once

#include <c10/util/hash.h>

#include <algorithm>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "api.hpp"

namespace rankwise {

inline constexpr std::string_view HANDLE_START = "rankwise:";

// Handles sort by the ranks that their backends began with.
inline std::string new_handle(int rank) {
    std::random_device random;
    char text[64];
    std::snprintf(text, sizeof text, "%010d:%08x%08x%08x", rank, random(), random(), random());
    return c10::str(HANDLE_START, text);
}

// This rank's place among `handles`, once they have been checked.
inline int place_among(const std::vector<std::string>& handles, const std::string& own) {
    std::vector<std::string> sorted = handles;
    std::ranges::sort(sorted);
    if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end())
        raise(c10::str("reconfigure: the handle ", *twice, " is listed twice"));
    for (size_t rank = 0; rank < handles.size(); ++rank) {
        if (!handles[rank].starts_with(HANDLE_START))
            raise(c10::str("reconfigure: handle ", rank, " is not one of rankwise's"));
    }
    const auto found = std::ranges::find(handles, own);
    if (found == handles.end()) raise("reconfigure: this rank's own handle is not among those given");
    return int(found - handles.begin());
}

// Where in the store they meet. Ranks that disagree on the members never meet.
inline std::string meeting_place(int64_t uuid, const std::vector<std::string>& handles) {
    return c10::str("reconfigure/", uuid, "/", c10::sha1(c10::Join(" ", handles)).str());
}

}  // namespace rankwise
