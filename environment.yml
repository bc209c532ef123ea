# Everything that a build and its tests need, without root. tools/wheel builds in it too.
#   micromamba create -f environment.yml && micromamba activate attncheck
name: attncheck
channels: [conda-forge, nodefaults]
dependencies:
  # Users link the wheel's static library with their own compiler, so this one is no newer than need be.
  - gxx_linux-64=12
  - gxx=12 # the names cc and c++, which the tests call
  - sysroot_linux-64=2.28 # the glibc of manylinux_2_28
  - cmake>=3.26
  - ninja
  - pip
  - python=3.12 # the first whose stable ABI is enough for nanobind
  # Leave these three out to build without the GPU kernels. CUDA 12 runs on older drivers than 13.
  - cuda-version=12.9
  - cuda-nvcc
  - cuda-cudart-static
  - cli11=2
  - dlpack=1
  - eigen=3.4
  - fmt=9.1
  - gtest=1
  - libboost-devel=1.86
  - libhwy=1.1
  - libzip=1
  - nlohmann_json=3
  - openssl=3
  - rapidcheck=2023.4.13
