#pragma once

// HMAC-SHA-256, as RFC 2104 and FIPS 180-4 define it. It is written here because the extension is
// compiled on the user's machine, which may lack a cryptographic library's headers, and because
// the thread that answers callers may not take the GIL to use Python's.

#include <array>
#include <cstdint>
#include <span>

namespace mesh {

using Digest = std::array<uint8_t, 32>;

Digest hmac_sha256(std::span<const uint8_t> key, std::span<const uint8_t> message);
bool equal_in_constant_time(const Digest& a, const Digest& b);

}  // namespace mesh
