// What CUDA's error codes mean for a run. The driver and the runtime number them alike, and
// tools/python/attncheck/_gpu_faults.py has the same two lists.
#pragma once

#include <algorithm>
#include <array>

namespace attncheck {

// Kinds of failure, as in RunResult.
inline constexpr const char* kRefusedLaunch = "refused launch";
inline constexpr const char* kBrokenContext = "broken context";
inline constexpr const char* kHang = "hang";

// Every later call in the process returns the same error, and only a new process is rid of it.
inline bool breaks_context(int code) {
  constexpr std::array kCodes = {
      226,  // an exception that the GPU contained
      700,  // illegal address
      702,  // the display's watchdog ended the kernel
      710,  // device assertion
      714,  // stack error
      715,  // illegal instruction
      716,  // misaligned address
      717,  // wrong address space
      718,  // invalid program counter
      719,  // any other exception, such as a trap
      721,  // tensor memory was not freed
      810,  // the MPS server ended the client
      911,  // an error in another device
  };
  return std::find(kCodes.begin(), kCodes.end(), code) != kCodes.end();
}

// The kernel did not start, and the context still works.
inline bool refuses_launch(int code) {
  constexpr std::array kCodes = {
      1,    // invalid value, as for too much shared memory
      9,    // too many threads or blocks, or none
      98,   // no such function on this device
      200,  // invalid image
      209,  // no image for this device
      218,  // the PTX did not compile
      222,  // the PTX is newer than the driver
      400,  // another device's stream
      701,  // too many registers
      720,  // a cooperative grid that does not fit
      912,  // invalid cluster size
  };
  return std::find(kCodes.begin(), kCodes.end(), code) != kCodes.end();
}

}  // namespace attncheck
