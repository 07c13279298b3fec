#include "base/hmac.h"

#include <algorithm>
#include <bit>
#include <vector>

namespace mesh {
namespace {

constexpr size_t kShaBlockBytes = 64;
using ShaState = std::array<uint32_t, 8>;

// These are the fractions of the square roots and of the cube roots of the first primes.
constexpr ShaState kShaInitialState{0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                                    0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
constexpr uint32_t kShaRoundConstants[]{
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

void sha256_compress(ShaState& state, const uint8_t* block) {
  using std::rotr;
  uint32_t words[64]{};
  for (size_t i = 0; i < kShaBlockBytes; ++i) words[i / 4] = words[i / 4] << 8 | block[i];
  for (int i = 16; i < 64; ++i) {
    const uint32_t x = words[i - 15], y = words[i - 2];
    words[i] = words[i - 16] + (rotr(x, 7) ^ rotr(x, 18) ^ x >> 3) + words[i - 7] +
               (rotr(y, 17) ^ rotr(y, 19) ^ y >> 10);
  }
  ShaState next = state;
  for (int i = 0; i < 64; ++i) {
    const auto [a, b, c, d, e, f, g, h] = next;
    const uint32_t first = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) +
                           kShaRoundConstants[i] + words[i];
    const uint32_t second =
        (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    next = {first + second, a, b, c, d + first, e, f, g};
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] += next[i];
}

Digest sha256(std::vector<uint8_t> message) {
  const uint64_t bits = uint64_t{8} * message.size();
  message.push_back(0x80);
  while ((message.size() + sizeof bits) % kShaBlockBytes != 0) message.push_back(0);
  for (int shift = 56; shift >= 0; shift -= 8) message.push_back(bits >> shift & 0xff);
  ShaState state = kShaInitialState;
  for (size_t offset = 0; offset < message.size(); offset += kShaBlockBytes)
    sha256_compress(state, &message[offset]);
  Digest digest;
  for (size_t i = 0; i < digest.size(); ++i) digest[i] = state[i / 4] >> (24 - i % 4 * 8) & 0xff;
  return digest;
}

}  // namespace

Digest hmac_sha256(std::span<const uint8_t> key, std::span<const uint8_t> message) {
  if (key.size() > kShaBlockBytes) return hmac_sha256(sha256({key.begin(), key.end()}), message);
  const auto keyed_hash = [&](uint8_t pad, std::span<const uint8_t> text) {
    std::vector<uint8_t> input(kShaBlockBytes + text.size(), pad);
    for (size_t i = 0; i < key.size(); ++i) input[i] ^= key[i];
    std::ranges::copy(text, input.begin() + kShaBlockBytes);
    return sha256(std::move(input));
  };
  return keyed_hash(0x5c, keyed_hash(0x36, message));
}

bool equal_in_constant_time(const Digest& a, const Digest& b) {
  volatile uint8_t difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference = difference | (a[i] ^ b[i]);
  return difference == 0;
}

}  // namespace mesh
