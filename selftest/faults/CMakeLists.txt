attncheck_library(faults
  SOURCES
    autograd/axial.cpp
    autograd/cores.cpp
    autograd/functions.cpp
    autograd/graph.cpp
    autograd/layers.cpp
    autograd/table.cpp
    axial.cpp
    backward_table.cpp
    catalogue.cpp
    controls.cpp
    core_table.cpp
    fractal.cpp
    gated_delta.cpp
    gated_delta_table.cpp
    hybrid.cpp
    kernels.cpp
    lattice.cpp
    layer_table.cpp
    linear.cpp
    linear_backward.cpp
    matrix.cpp
    memory.cpp
    misreading.cpp
    packing.cpp
    packing_table.cpp
    quirks.cpp
    real_shape_table.cpp
    real_value_table.cpp
    rope.cpp
    rowwise.cpp
    softmax.cpp
    softmax_backward.cpp
    softmax_online.cpp
    softmax_scores.cpp
    softmax_table.cpp
  PUBLIC attncheck_core)

target_compile_options(attncheck_faults PRIVATE -ftree-vectorize)

attncheck_test(faults SOURCES catalogue_test.cpp LIBRARIES attncheck_faults)
