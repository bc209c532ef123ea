attncheck_library(faults
  SOURCES
    append_codes.cpp
    autograd/functions.cpp
    autograd/graph.cpp
    autograd/layers.cpp
    autograd/table.cpp
    backward_table.cpp
    catalogue.cpp
    controls.cpp
    core_table.cpp
    delta_heads.cpp
    dropout_draws.cpp
    kernels.cpp
    lattice.cpp
    layer_table.cpp
    matrix.cpp
    memory.cpp
    misreading.cpp
    packing.cpp
    packing_table.cpp
    page_walk.cpp
    paged_softmax.cpp
    paging_table.cpp
    quantizing.cpp
    quantizing_inputs.cpp
    quantizing_table.cpp
    quirks.cpp
    real_shape_table.cpp
    real_value_table.cpp
    rope_turns.cpp
    rowwise.cpp
    selection.cpp
    selection_faults.cpp
    softmax_online.cpp
    softmax_scores.cpp
    stored.cpp
    stored_codes.cpp
    stored_faults.cpp
    weighting.cpp
    weighting_faults.cpp
  PUBLIC attncheck_core)
attncheck_variant_sources(faults selftest/faults/variants.inc NAME.cpp)
attncheck_variant_sources(faults selftest/faults/backward_variants.inc NAME_backward.cpp)
attncheck_variant_sources(faults selftest/faults/autograd/variants.inc autograd/NAME.cpp)
attncheck_variant_sources(faults selftest/faults/tables.inc NAME_table.cpp)

target_compile_options(attncheck_faults PRIVATE ${attncheck_vectorizing})

attncheck_test(faults SOURCES catalogue_test.cpp LIBRARIES attncheck_faults)
