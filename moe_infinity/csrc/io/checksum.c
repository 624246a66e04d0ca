/* XXH3's 64 bits, as its specification has them for inputs of more than 240 bytes and no seed. */
#include "core.h"

enum { STRIPE = 64, STRIPES = 16, SECRET_BYTES = 192 };

static const uint8_t SECRET[SECRET_BYTES + 1] =
    "\xb8\xfe\x6c\x39\x23\xa4\x4b\xbe\x7c\x01\x81\x2c\xf7\x21\xad\x1c\xde\xd4\x6d\xe9\x83\x90\x97\xdb"
    "\x72\x40\xa4\xa4\xb7\xb3\x67\x1f\xcb\x79\xe6\x4e\xcc\xc0\xe5\x78\x82\x5a\xd0\x7d\xcc\xff\x72\x21"
    "\xb8\x08\x46\x74\xf7\x43\x24\x8e\xe0\x35\x90\xe6\x81\x3a\x26\x4c\x3c\x28\x52\xbb\x91\xc3\x00\xcb"
    "\x88\xd0\x65\x8b\x1b\x53\x2e\xa3\x71\x64\x48\x97\xa2\x0d\xf9\x4e\x38\x19\xef\x46\xa9\xde\xac\xd8"
    "\xa8\xfa\x76\x3f\xe3\x9c\x34\x3f\xf9\xdc\xbb\xc7\xc7\x0b\x4f\x1d\x8a\x51\xe0\x4b\xcd\xb4\x59\x31"
    "\xc8\x9f\x7e\xc9\xd9\x78\x73\x64\xea\xc5\xac\x83\x34\xd3\xeb\xc3\xc5\x81\xa0\xff\xfa\x13\x63\xeb"
    "\x17\x0d\xdd\x51\xb7\xf0\xda\x49\xd3\x16\x55\x26\x29\xd4\x68\x9e\x2b\x16\xbe\x58\x7d\x47\xa1\xfc"
    "\x8f\xf8\xb8\xd1\x7a\xd0\x31\xce\x45\xcb\x3a\x8f\x95\x16\x04\x28\xaf\xd7\xfb\xca\xbb\x4b\x40\x7e";

#define PRIME_64 0x9e3779b185ebca87u
#define PRIME_32 0x9e3779b1u

INLINE uint64_t word(const uint8_t *at, int64_t index) {
    uint64_t value;
    return memcpy(&value, at + 8 * index, 8), value;
}

INLINE void accumulate(uint64_t *sums, const uint8_t *stripe, const uint8_t *secret) {
    UNROLL for (int i = 0; i < 8; i++) {
        uint64_t keyed = word(stripe, i) ^ word(secret, i);
        sums[i ^ 1] += word(stripe, i);
        sums[i] += (keyed & 0xffffffff) * (keyed >> 32);
    }
}

uint64_t moe_checksum(const uint8_t *data, int64_t size) {
    uint64_t sums[8] = {
        0xc2b2ae3d, PRIME_64, 0xc2b2ae3d27d4eb4f, 0x165667b19e3779f9,
        0x85ebca77c2b2ae63, 0x85ebca77, 0x27d4eb2f165667c5, PRIME_32,
    };
    for (int64_t stripe = 0; stripe < (size - 1) / STRIPE; stripe++) {
        __builtin_prefetch((const void *)((uintptr_t)data + (stripe + 32) * STRIPE));
        accumulate(sums, data + stripe * STRIPE, SECRET + stripe % STRIPES * 8);
        if (stripe % STRIPES < STRIPES - 1) continue;
        UNROLL for (int i = 0; i < 8; i++)
            sums[i] = (sums[i] ^ sums[i] >> 47 ^ word(SECRET + SECRET_BYTES - STRIPE, i)) * PRIME_32;
    }
    accumulate(sums, data + size - STRIPE, SECRET + SECRET_BYTES - STRIPE - 7);
    uint64_t hash = size * PRIME_64;
    for (int i = 0; i < 8; i += 2) {
        unsigned __int128 product = sums[i] ^ word(SECRET + 11, i);
        product *= sums[i + 1] ^ word(SECRET + 11, i + 1);
        hash += (uint64_t)product ^ (uint64_t)(product >> 64);
    }
    hash = (hash ^ hash >> 37) * 0x165667919e3779f9;
    return hash ^ hash >> 32;
}
