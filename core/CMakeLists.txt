attncheck_library(core
  SOURCES
    atomic_file.cpp
    binder.cpp
    bytes.cpp
    case.cpp
    contract.cpp
    dtype.cpp
    implementation.cpp
    layout.cpp
    names.cpp
    npy.cpp
    npz.cpp
    parallel.cpp
    params.cpp
    problem.cpp
    safetensors.cpp
    schema.cpp
    slicing.cpp
    tensor.cpp
    tensor_files.cpp
    variant.cpp
    schemas/axial.cpp
    schemas/axial_contract.cpp
    schemas/fractal.cpp
    schemas/gated_delta.cpp
    schemas/hybrid.cpp
    schemas/linear.cpp
    schemas/common.cpp
    schemas/packing.cpp
    schemas/rmsnorm.cpp
    schemas/rope.cpp
    schemas/softmax.cpp
    schemas/swiglu.cpp
    schemas/transformer_layer.cpp
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json
  PRIVATE OpenMP::OpenMP_CXX Libzip::Libzip)

attncheck_test(core SOURCES case_test.cpp problem_test.cpp tensor_test.cpp LIBRARIES attncheck_core)
