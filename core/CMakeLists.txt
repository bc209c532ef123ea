attncheck_library(core
  SOURCES
    atomic_file.cpp
    binder.cpp
    bytes.cpp
    case.cpp
    contract.cpp
    dtype.cpp
    element_runs.cpp
    implementation.cpp
    key_selection.cpp
    layout.cpp
    memory.cpp
    mods.cpp
    names.cpp
    npy.cpp
    npz.cpp
    parallel.cpp
    params.cpp
    problem.cpp
    quantization.cpp
    safetensors.cpp
    schema.cpp
    slicing.cpp
    tensor.cpp
    tensor_files.cpp
    variant.cpp
    weighting.cpp
    expressions/captured.cpp
    expressions/domain.cpp
    expressions/expression.cpp
    expressions/reader.cpp
    presentations/page_pools.cpp
    presentations/page_table.cpp
    presentations/paged_cache.cpp
    presentations/pager.cpp
    presentations/pool_contents.cpp
    presentations/presentation.cpp
    schemas/common.cpp
    schemas/key_selection.cpp
    schemas/mods.cpp
    schemas/packing.cpp
    schemas/rope_scaling.cpp
    schemas/stored_inputs.cpp
    schemas/weighting.cpp
    stored/codes.cpp
    stored/descales.cpp
    stored/formats.cpp
    stored/requests.cpp
    stored/stored.cpp
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json
  PRIVATE OpenMP::OpenMP_CXX Libzip::Libzip)
attncheck_variant_sources(core core/schemas/variants.inc schemas/NAME.cpp REQUIRED)
target_compile_options(attncheck_core PRIVATE ${attncheck_vectorizing})

attncheck_test(core SOURCES case_test.cpp problem_test.cpp schema_test.cpp tensor_test.cpp
  element_runs_test.cpp expressions/expression_test.cpp
  LIBRARIES attncheck_core)
