attncheck_library(reference
  SOURCES
    ensemble.cpp
    evaluate_digits50.cpp
    evaluate_extended.cpp
    evaluate_f64.cpp
    expectation.cpp
    lattice.cpp
    perturber.cpp
    table.cpp
    budgets/axial_contract.cpp
    budgets/error_model.cpp
    budgets/linear.cpp
    budgets/rope.cpp
    budgets/softmax.cpp
    fast/panel.cpp
    fast/softmax_sweep.cpp
  PUBLIC attncheck_core
  PRIVATE Boost::headers Eigen3::Eigen hwy::hwy)

# The budgets' inner loops are written for the auto-vectorizer.
set_source_files_properties(budgets/linear.cpp perturber.cpp PROPERTIES COMPILE_OPTIONS -O3)
# Time there goes into Boost's arithmetic, which -O2 compiles slowly and runs little faster.
set_source_files_properties(evaluate_digits50.cpp evaluate_extended.cpp
  PROPERTIES COMPILE_OPTIONS -O1)
