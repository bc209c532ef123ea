attncheck_library(reference
  SOURCES
    appended_codes.cpp
    copies.cpp
    empty_rows.cpp
    ensemble.cpp
    evaluate_digits50.cpp
    evaluate_extended.cpp
    evaluate_f64.cpp
    expectation.cpp
    flushed_inputs.cpp
    lattice.cpp
    perturber.cpp
    possible.cpp
    products.cpp
    rope_plan.cpp
    selected_keys.cpp
    sequences.cpp
    table.cpp
    visibility.cpp
    budgets/error_model.cpp
    budgets/linear_gradients.cpp
    budgets/sigmoid.cpp
    budgets/softmax_gradient_panel.cpp
    budgets/softmax_gradient_row.cpp
    budgets/softmax_gradients.cpp
    budgets/softmax_model.cpp
    budgets/softmax_panel.cpp
    fast/panel.cpp
    fast/softmax_sweep.cpp
    gradients/differentiate.cpp
    mods/exact_steps.cpp
    mods/hidden_keys.cpp
    mods/running_error.cpp
    mods/slope.cpp
    quantized/extents.cpp
    quantized/grids.cpp
    quantized/operands.cpp
    quantized/softmax.cpp
    quantized/sweep.cpp
  PUBLIC attncheck_core
  PRIVATE Boost::headers Eigen3::Eigen hwy::hwy)
attncheck_variant_sources(reference reference/budgets/variants.inc budgets/NAME.cpp)

attncheck_list_variants(reference/formulas/variants.inc PATTERNS formulas/NAME.h REQUIRED)
# A macro cannot include a file.
list(TRANSFORM variant_files REPLACE ".+" "#include \"reference/\\0\"\n")
string(JOIN "" includes ${variant_files})
file(CONFIGURE OUTPUT ${ATTNCHECK_GENERATED}/reference/formulas/headers.inc CONTENT "${includes}")

# Highway compiles each of these several times over.
set_source_files_properties(fast/panel.cpp fast/softmax_sweep.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# The budgets' inner loops are written for the auto-vectorizer.
target_compile_options(attncheck_reference PRIVATE ${attncheck_vectorizing})
# Eigen takes long, so the other files do not wait for it.
set_source_files_properties(evaluate_f64.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# Time there goes into Boost's arithmetic or the tape, so -O2 would only compile more slowly.
set_source_files_properties(evaluate_digits50.cpp evaluate_extended.cpp gradients/differentiate.cpp
  PROPERTIES COMPILE_OPTIONS -O1)

add_subdirectory(gpu)

attncheck_test(reference
  SOURCES copies_test.cpp evaluate_test.cpp products_test.cpp fast/sweep_test.cpp
    gradients/gradients_test.cpp
  LIBRARIES attncheck_reference hwy::hwy)
